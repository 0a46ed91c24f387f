"""A table's lines as rows, where a quotation mark may open a cell or be just text."""

from __future__ import annotations

import collections
import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import etx
from etx_plugin_hub import limits
from etx_plugin_hub.readers.columns import Row

# Tables with these separators are often written with no quoting.
_OFTEN_UNQUOTED = "\t|"


class _TooLongError(Exception):
    pass


class Rows:
    """Iterates over the rows that are not blank, with their line numbers and without empty cells at the end."""

    def __init__(self, path: Path, lines: Iterator[str], separator: str) -> None:
        self._path, self._lines, self._separator = path, lines, separator
        self._put_back: collections.deque[str] = collections.deque()
        self._number = self._width = 0

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        while (first := self._next_line()) is not None:
            taken = [first]
            row = self._quoted_row(taken)
            if row is None or (self._separator in _OFTEN_UNQUOTED and self._has_stray_quotes(row, taken)):
                self._put_back.extendleft(reversed(taken[1:]))
                row, taken = self._split(first), [first]
            self._number, self._width = self._number + len(taken), max(self._width, len(row))
            while row and not row[-1].strip():
                row.pop()
            if row:
                yield self._number, row

    def _next_line(self) -> str | None:
        return self._put_back.popleft() if self._put_back else next(self._lines, None)

    def _split(self, line: str) -> Row:
        return line.rstrip("\n").split(self._separator)

    def _quoted_row(self, taken: list[str]) -> Row | None:
        """By the rules of CSV, from the line that is ``taken`` and those that it adds. None if they do not apply."""

        def lines() -> Iterator[str]:
            yield taken[0]
            characters = len(taken[0])
            while (line := self._next_line()) is not None:
                taken.append(line)
                if characters + len(line.rstrip("\n")) > limits.MAX_LINE_CHARACTERS:
                    raise _TooLongError
                characters += len(line)
                yield line

        # csv's own limit on a cell holds for the whole process, so it is raised only while a row is read.
        before, separator = csv.field_size_limit(limits.MAX_LINE_CHARACTERS), self._separator
        try:
            return next(csv.reader(lines(), delimiter=separator, skipinitialspace=separator != "\t", strict=True))
        except _TooLongError:
            if self._width > 1 and separator in _OFTEN_UNQUOTED and self._are_whole_rows(taken):
                return None
            where = f"The row from line {self._number + 1} of {self._path}"
            raise limits.too_long(where, "Close its quotes, or shorten it.") from None
        except csv.Error as error:
            if separator in _OFTEN_UNQUOTED:
                return None
            raise etx.UsageError(
                f"Line {self._number + len(taken)} of {self._path} is not valid: {error}.",
                "Check its quotes.",
                code="bad-samples",
            ) from None
        finally:
            csv.field_size_limit(before)

    def _has_stray_quotes(self, row: Row, taken: Sequence[str]) -> bool:
        """Two marks that are just text also read as a quoted cell, which then swallows the cells and rows between."""
        swallows_cells = any(self._separator in line.lstrip("\t") for cell in row for line in cell.split("\n"))
        if not self._width or (len(taken) == 1 and not swallows_cells):
            return False
        if any(len(self._split(line)) > self._width for line in taken):
            return False
        if self._width > 1 and self._are_whole_rows(taken):
            return True
        if not swallows_cells and (self._width > 1 or self._path.suffix.lower() != ".tsv"):
            return False
        raise etx.UsageError(
            f"The quotation mark on line {self._number + 1} of {self._path} may be text, or open a cell that ends "
            f"on line {self._number + len(taken)}.",
            "Give every row all its cells, or save it as .jsonl."
            if self._width > 1
            else "Name it .txt if each line is a text, or .csv if quotes join lines.",
            code="bad-samples",
        )

    def _are_whole_rows(self, lines: Sequence[str]) -> bool:
        """A later line that starts with a tab is more likely indented."""
        rows = [self._split(line) for line in lines if line.strip()]
        return all(len(row) == self._width for row in rows) and all(row[0] for row in rows[1:])
