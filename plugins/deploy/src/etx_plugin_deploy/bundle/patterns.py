"""Translate a tokenizer's regular expression for ``std::wregex``, which has no Unicode character classes."""

from __future__ import annotations

import functools
import itertools
import re
import sys
import unicodedata

_PART = re.compile(r"\\[pP]\{\w+\}|\\.|\(\?[^:=!]*[:=!]|[?*+}]\+|.", re.DOTALL)


class UnsupportedError(Exception):
    """The tokenizer has a feature that the C++ one lacks. The message names that feature."""


def for_cpp(pattern: str) -> str:
    parts, is_in_class = [], False
    ignores_case = [False]  # For each group that is open.
    for part in _PART.findall(pattern):
        if re.fullmatch(r"\\([pP]\{\w+\}|[sSdD])", part):
            part = _ranges(part) if is_in_class else f"[{_ranges(part)}]"
        elif re.fullmatch(r"\\[^\Wrntf]", part) or (is_in_class and (part == "[" or ignores_case[-1])):
            raise UnsupportedError(f"{part} in a pattern")
        elif is_in_class or part == "[":
            is_in_class = part != "]"
        elif part in ("(", "(?:", "(?=", "(?!", "(?i:"):
            ignores_case.append(ignores_case[-1] or part == "(?i:")
            part = part.replace("i", "")
        elif part == ")":
            ignores_case.pop()
        elif part.startswith("(?") or part in (".", "^", "$") or re.fullmatch(r"[?*+}]\+", part):
            raise UnsupportedError(f"{part} in a pattern")
        elif ignores_case[-1] and part.isalpha():
            part = f"[{part.lower()}{part.upper()}]"
        parts.append(part)
    return "".join(parts)


@functools.cache
def _ranges(escape: str) -> str:
    """Return the ranges of characters that an escape stands for, to be put between square brackets."""
    category = "Nd" if escape[1] in "dD" else escape[3:-1]
    if escape[1] in "pP" and not re.fullmatch("[CLMNPSZ][a-z]?", category):
        raise UnsupportedError(f"{escape} in a pattern")

    def is_member(code: int) -> bool:
        if escape[1] in "sS":  # Python also counts four separators of ASCII.
            return (chr(code).isspace() and not 0x1C <= code <= 0x1F) == escape[1].islower()
        return unicodedata.category(chr(code)).startswith(category) == escape[1].islower()

    runs = (list(run) for is_in, run in itertools.groupby(range(1, sys.maxunicode + 1), is_member) if is_in)
    return "".join(f"{_literal(run[0])}-{_literal(run[-1])}" for run in runs)


def _literal(code: int) -> str:
    return f"\\{chr(code)}" if chr(code) in "\\]-[^" else chr(code)
