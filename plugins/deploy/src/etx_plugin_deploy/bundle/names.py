"""Turn a model's names and texts into identifiers and literals that are valid, whatever characters they hold."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable

# Keywords and lower-case macros of C, C++, Kotlin and Java, and the members that a wrapper has anyway.
_RESERVED = frozenset(
    """
    abstract alignas alignof and and_eq as asm assert auto bitand bitor bool boolean break byte case catch char char8_t
    char16_t char32_t class close co_await co_return co_yield compl complex concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum equals errno explicit export extends
    extern false final finalize finally float for friend fun getClass goto hashCode i386 if implements import in inline
    instanceof int interface is linux long math_errhandling mutable namespace native new noexcept not not_eq notify
    notifyAll null nullptr object offsetof operator or or_eq package private protected public register reinterpret_cast
    requires reset restrict return short signed sizeof static static_assert static_cast std stderr stdin stdout strictfp
    struct super switch synchronized template this thread_local throw throws toString transient true try typealias
    typedef typeid typename typeof union unix unsigned using val var virtual void volatile wait wchar_t when while xor
    xor_eq alloca
    """.split()  # noqa: SIM905
)
_LONGEST = 48


def _words(name: str, fallback: str) -> list[str]:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()[:_LONGEST]
    words = re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", plain).lower())
    return words if words and not words[0][0].isdigit() else [fallback, *words]


def snake(name: str, fallback: str) -> str:
    return "_".join(_words(name, fallback))


def camel(name: str, fallback: str) -> str:
    first, *others = _words(name, fallback)
    return first + "".join(word.capitalize() for word in others)


def identifiers(names: Iterable[str], fallback: str, style: Callable[[str, str], str] = snake) -> list[str]:
    """Return an identifier for each name. None is a keyword, and they differ by more than case and underscores."""
    found: dict[str, str] = {}
    for name in names:
        stem = style(name, fallback)
        stem = chosen = style(f"{stem} {fallback}", fallback) if stem in _RESERVED else stem
        number = 1
        while (key := chosen.replace("_", "").lower()) in found:
            number += 1
            chosen = f"{stem}{'_' * (style is snake)}{number}"
        found[key] = chosen
    return list(found.values())


def type_name(identifier: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in identifier.split("_"))


def c_string(text: str | bytes) -> str:
    """Return a C string literal in UTF-8. Question marks are escaped, since they could start a trigraph."""
    content = text.encode(errors="replace") if isinstance(text, str) else text
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in content) + '"'


def kotlin_string(text: str) -> str:
    content = text.encode("utf-16-be", "surrogatepass")
    units = (int.from_bytes(content[index : index + 2]) for index in range(0, len(content), 2))
    return '"' + "".join(chr(u) if 32 <= u < 127 and chr(u) not in '"\\$' else f"\\u{u:04x}" for u in units) + '"'


def markdown_code(text: str) -> str:
    """Return a Markdown code span on one line, which is also safe in a table."""
    shown = "".join(char if char.isprintable() and char not in "`|" else f"\\u{ord(char):04x}" for char in text)
    return f"`{shown or ' '}`"
