"""How much of a file is read, and how deep. Each limit is checked before the memory is taken."""

from __future__ import annotations

import re
from pathlib import Path

import etx

MAX_LINE_CHARACTERS = 10_000_000
MAX_JSON_BYTES = 50_000_000
MAX_JSON_DEPTH = 100
MAX_CONTEXT_TOKENS = 131_072
# A tokenizer works through a whole text before it cuts it, so what cannot fit is not given to it.
MOST_CHARACTERS_PER_TOKEN = 1000

# A string is matched whole, so that the brackets in it do not count.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}


def too_long(what: str, remedy: str) -> etx.UsageError:
    return etx.UsageError(
        f"{what} has more than {MAX_LINE_CHARACTERS:,} characters, the limit.", remedy, code="over-limit"
    )


def too_deep(what: str) -> etx.UsageError:
    return etx.UsageError(
        f"{what} is nested more than {MAX_JSON_DEPTH} levels deep, the limit.",
        "Remove the nested value.",
        code="over-limit",
    )


def check_depth(document: str, what: str) -> None:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(document):
        depth += _DEPTH_CHANGE.get(document[token.start()], 0)
        if depth > MAX_JSON_DEPTH:
            raise too_deep(what)


def json_text(path: Path) -> str:
    """The text of a JSON file that is within the limits."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise etx.UsageError(
            f"{path} has more than {MAX_JSON_BYTES:,} bytes, the limit for a model's settings.",
            "Check that it is the right file.",
            code="over-limit",
        )
    document = path.read_text(encoding="utf-8-sig")
    check_depth(document, str(path))
    return document
