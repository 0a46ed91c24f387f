"""Texts from ``.txt``, ``.jsonl`` and table files. Each item is one text, or a pair, and then any label."""

from __future__ import annotations

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import chardet

import etx
from etx_plugin_hub import limits
from etx_plugin_hub.readers import tables
from etx_plugin_hub.readers.columns import Choice, Takes, Wanted

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson")
# Legacy code pages cannot be told apart for certain, so none is guessed.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def read(path: Path, label: str, context: etx.Context, wanted: Wanted) -> Iterator[tuple[str, ...]]:
    """The columns that are read are noted in ``context``. ``label`` names the file or its folder in an error."""
    suffix, lines = path.suffix.lower(), lines_of(path)
    items: Iterator[Sequence[str]]
    if suffix == ".txt" and not wanted.names:
        if wanted.needs_pair:
            raise etx.UsageError(
                f"The model takes a question and its context, and {path} has one text on each line.",
                "Give a .csv or .jsonl file with the columns question and context.",
                code="bad-samples",
            )
        items = ([line] for line in lines)
    else:
        chose = functools.partial(_report, label, context, wanted)
        items = (_json_lines if suffix in (".jsonl", ".ndjson") else tables.read)(path, lines, wanted, chose)
    for item in items:
        texts = tuple(unicodedata.normalize("NFC", text.replace("\xa0", " ").strip()) for text in item)
        if wanted.labels and any(texts) and not (texts[-1] and any(texts[:-1])):
            lacks, shown = ("text", texts[-1]) if texts[-1] else ("label", " ".join(texts).strip())
            raise etx.UsageError(
                f"The row {shown[:40]!r} of {path} has no {lacks}.", "Complete it, or remove it.", code="bad-labels"
            )
        if any(texts):
            yield texts


def _report(label: str, context: etx.Context, wanted: Wanted, choice: Choice) -> None:
    """Notes go into the manifest, so they name no file."""
    first, *second = choice.names[:-1] if wanted.labels else choice.names
    if wanted.labels:
        context.note(f"Labels were read from the column {choice.names[-1]}.")
    if wanted.takes is Takes.FILE:
        return
    if second:
        context.note(f"Pairs of texts were read from the columns {first} and {second[0]}.")
        return
    context.note(f"Texts were read from the {f'column {first}' if first else 'only column'}.")
    if wanted.takes is Takes.USUALLY_PAIR and choice.other_prose and not wanted.names:
        other = choice.other_prose[0]
        raise etx.UsageError(
            f"The model seems to take pairs of texts, and {label} has prose in the column {other} too.",
            f"To read both, add -M text_column={first},{other}; for one text, -M text_column={first}.",
            code="bad-samples",
        )


def lines_of(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            head = file.read(4096)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf")):
            raise etx.UsageError(
                f"{path} is a spreadsheet or a document, not plain text.", "Save it as CSV UTF-8.", code="bad-samples"
            )
        encoding = chardet.detect(head, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"]
        with path.open(encoding=encoding or "utf-8", errors="surrogateescape") as text:
            for number, line in enumerate(iter(lambda: text.readline(limits.MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > limits.MAX_LINE_CHARACTERS and not line.endswith("\n"):
                    raise limits.too_long(f"Line {number} of {path}", "Put one sample on each line, or shorten it.")
                if "\0" in line:
                    raise etx.UsageError(
                        f"Line {number} of {path} has a NUL character.",
                        "Save it as plain UTF-8 text.",
                        code="bad-samples",
                    )
                if re.search("[\udc80-\udcff]", line):
                    raise etx.UsageError(
                        f"{path} is not UTF-8 or UTF-16 text, at line {number}, and another encoding cannot be told.",
                        "Save it as UTF-8; in a spreadsheet, as CSV UTF-8.",
                        code="bad-samples",
                    )
                yield line.replace("\ufeff", "").replace("\x1a", "")  # Joined files, and an old end-of-file mark.
    except (OSError, UnicodeError) as error:
        raise etx.UsageError(f"Cannot read {path}: {error}.", "Save it again, as UTF-8.", code="bad-samples") from error


def _json_lines(
    path: Path, lines: Iterator[str], wanted: Wanted, chose: Callable[[Choice], None]
) -> Iterator[Sequence[str]]:
    chosen: list[str] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        limits.check_depth(line, f"Line {number} of {path}")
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
        values = [str(value) if isinstance(value, str | int | float) else "" for value in record.values()]
        if (
            len(chosen) == 1 + bool(wanted.labels)
            and not wanted.names
            and (pair := wanted.pair(list(record), [values]))
        ):
            raise etx.UsageError(
                f"Line {number} of {path} has the pair {' and '.join(pair)}, and the first line has not.",
                "Give every line the same keys, or choose with -M text_column=NAME.",
                code="bad-samples",
            )
        if not chosen:
            chose(choice := wanted.choose(path, list(record), [values]))
            chosen = [list(record)[place] for place in choice.places]
        if wanted.labels:
            record[chosen[-1]] = _label(record.get(chosen[-1]), f"Line {number} of {path}")
        if bad := [key for key in chosen if key not in record or not isinstance(record[key], str | None)]:
            raise etx.UsageError(
                f"Line {number} of {path} has no text under {bad[0]}.",
                "Correct or remove that line.",
                code="bad-samples",
            )
        yield [record[key] or "" for key in chosen]


def _label(value: Any, where: str) -> str | None:
    if isinstance(value, list | dict):
        raise etx.UsageError(
            f"{where} has several labels.", "Give one, or give the labels as an array in an .npz.", code="bad-labels"
        )
    return None if value is None else str(int(value) if isinstance(value, bool) else value)
