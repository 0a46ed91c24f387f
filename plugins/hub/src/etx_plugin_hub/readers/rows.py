"""Split a table's lines into rows, with Python's ``csv``."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import etx
from etx_plugin_hub import limits
from etx_plugin_hub.readers.columns import Row

# Tables with these separators are often written without quoting, so a quotation mark in them may be text.
_OFTEN_UNQUOTED = "\t|"
_CHECKED_ROWS = 200


def read(path: Path, lines: Iterable[str], separator: str) -> Iterator[tuple[int, Row]]:
    """Yield each row that is not blank with the number of its first line, and without empty cells at its end."""
    if separator in _OFTEN_UNQUOTED:
        lines, first_lines = itertools.tee(lines)
        try:
            for _ in itertools.islice(_parse(path, first_lines, separator), _CHECKED_ROWS):
                pass
        except etx.UsageError as error:
            if not isinstance(error.__cause__, csv.Error):
                raise
            # The quotes break CSV's rules, so no program that quotes its cells wrote this file.
            return _parse(path, lines, separator, csv.QUOTE_NONE)
    return _parse(path, lines, separator)


def _parse(
    path: Path, lines: Iterable[str], separator: str, quoting: Literal[0, 3] = csv.QUOTE_MINIMAL
) -> Iterator[tuple[int, Row]]:
    width = start = characters = 0

    def within_limit() -> Iterator[str]:
        nonlocal characters
        for line in lines:
            if (characters := characters + len(line)) > limits.MAX_LINE_CHARACTERS + 1:
                raise limits.too_long(f"The row from line {start} of {path}", "Close its quotes, or shorten it.")
            yield line

    reader = csv.reader(
        within_limit(), delimiter=separator, quoting=quoting, skipinitialspace=separator != "\t", strict=True
    )
    while True:
        start, characters = reader.line_num + 1, 0
        # csv's limit on a cell holds for the whole process, so it is raised only while a row is read.
        before = csv.field_size_limit(limits.MAX_LINE_CHARACTERS)
        try:
            row = next(reader, None)
        except csv.Error as error:
            cause = f"The row from line {start} of {path} is not valid: {error}."
            remedy = f"Check its quotes. If the separator is not {separator!r}, name it in a first line, as in sep=;"
            raise etx.UsageError(cause, remedy, code="bad-samples") from error
        finally:
            csv.field_size_limit(before)
        if row is None:
            return
        if separator in _OFTEN_UNQUOTED and _may_hide_cells(row, separator, width, path):
            raise etx.UsageError(
                f"The quotation mark on line {start} of {path} may be text, or open a cell that ends "
                f"on line {reader.line_num}.",
                "Name it .txt if each line is a text, or save it as .jsonl or with commas.",
                code="bad-samples",
            )
        width = max(width, len(row))
        while row and not row[-1].strip():
            row.pop()
        if row:
            yield start, row


def _may_hide_cells(row: Row, separator: str, width: int, path: Path) -> bool:
    """Two marks that are only text also read as one quoted cell, which then holds the cells and rows between them."""
    if width == 1 and path.suffix.lower() == ".tsv":
        return "\n" in row[0] if row else False
    return any(separator in cell and ("\n" in cell or len(row) < width) for cell in row)
