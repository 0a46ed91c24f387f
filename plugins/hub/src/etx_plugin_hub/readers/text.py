"""Texts from ``.txt``, ``.jsonl`` and table files. Each item is one text, or a pair."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import chardet

import etx
from etx_plugin_hub.readers import tables

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson")
# Legacy code pages cannot be told apart for certain, so none is guessed.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def read(path: Path, columns: Sequence[str] = (), pairs: bool = False) -> Iterator[tuple[str, ...]]:
    """``columns`` names the text's column, or a pair's two. With ``pairs``, a question and its context are needed."""
    suffix, lines = path.suffix.lower(), _lines(path)
    items: Iterator[Sequence[str]]
    if suffix == ".txt" and not columns:
        if pairs:
            raise etx.UsageError(
                f"The model takes a question and its context, and {path} has one text on each line.",
                "Give a .csv or .jsonl file with the columns question and context.",
                code="bad-samples",
            )
        items = ([line] for line in lines)
    else:
        items = (_json_lines if suffix in (".jsonl", ".ndjson") else tables.read)(path, lines, columns, pairs)
    for item in items:
        texts = tuple(unicodedata.normalize("NFC", text.replace("\xa0", " ").strip()) for text in item)
        if any(texts):
            yield texts


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            head = file.read(4096)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf")):
            raise etx.UsageError(
                f"{path} is a spreadsheet or a document, not plain text.", "Save it as CSV UTF-8.", code="bad-samples"
            )
        encoding = chardet.detect(head, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"]
        with path.open(encoding=encoding or "utf-8", errors="surrogateescape") as text:
            for number, line in enumerate(text, 1):
                if "\0" in line:
                    raise etx.UsageError(
                        f"Line {number} of {path} has a NUL character.",
                        "Save it as plain UTF-8 text.",
                        code="bad-samples",
                    )
                if any("\udc80" <= character <= "\udcff" for character in line):
                    raise etx.UsageError(
                        f"{path} is not UTF-8 or UTF-16 text, at line {number}, and another encoding cannot be told.",
                        "Save it as UTF-8; in a spreadsheet, as CSV UTF-8.",
                        code="bad-samples",
                    )
                yield line.replace("\ufeff", "").replace("\x1a", "")  # Joined files, and an old end-of-file mark.
    except (OSError, UnicodeError) as error:
        raise etx.UsageError(f"Cannot read {path}: {error}.", "Save it again, as UTF-8.", code="bad-samples") from error


def _json_lines(path: Path, lines: Iterator[str], columns: Sequence[str], pairs: bool) -> Iterator[Sequence[str]]:
    chosen: list[str] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            raise etx.UsageError(
                f"Line {number} of {path} is not JSON: {error}.", "Put one object on each line.", code="bad-samples"
            ) from None
        record = {"text": record} if isinstance(record, str) else record
        if not isinstance(record, dict):
            raise etx.UsageError(
                f"Line {number} of {path} is not a JSON object.", "Put one object on each line.", code="bad-samples"
            )
        if not chosen:
            values = [value if isinstance(value, str) else "" for value in record.values()]
            chosen = [list(record)[index] for index in tables.choose(path, list(record), [values], columns, pairs)]
        if bad := [key for key in chosen if key not in record or not isinstance(record[key], str | None)]:
            raise etx.UsageError(
                f"Line {number} of {path} has no text under {bad[0]}.",
                "Correct or remove that line.",
                code="bad-samples",
            )
        yield [record[key] or "" for key in chosen]
