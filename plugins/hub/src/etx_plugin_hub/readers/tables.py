"""CSV and its relatives: find the separator and the header, and read the rows."""

from __future__ import annotations

import collections
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import etx
from etx_plugin_hub import limits
from etx_plugin_hub.readers.columns import Choice, Row, Wanted, key
from etx_plugin_hub.readers.rows import Rows

_SEPARATORS = [",", ";", "\t", "|"]
_SNIFFED_LINES, _SNIFFED_CHARACTERS = 200, 100_000

Item = TypeVar("Item")


def read(path: Path, lines: Iterator[str], wanted: Wanted, chose: Callable[[Choice], None]) -> Iterator[Sequence[str]]:
    head = _leading(lines, len)
    declared = re.fullmatch(r'"?sep=(.)"?\n?', head[0], re.IGNORECASE) if head else None  # As Excel reads it.
    head = head[1:] if declared else head
    if not declared and path.suffix.lower() == ".tsv" and 2 * sum("\t" in line for line in head) > len(head):
        separator = "\t"  # Quotation marks that are just text would mislead the search.
    else:
        separator = _separator(head, [declared[1]] if declared else _SEPARATORS, wanted)
    rows = iter(Rows(path, itertools.chain(head, lines), separator))
    first = _leading(rows, lambda numbered: sum(map(len, numbered[1])))
    if not first:
        return
    start = _header_position([row for _, row in first], wanted)
    header, body = first[start][1], first[start + 1 :]
    is_unnamed = not wanted.names and not wanted.is_named_in(header)
    if is_unnamed and len(header) == 1 and not wanted.needs_pair:
        # One column under no known name: a cell of several words is a text already, and one word is a header.
        if " " in header[0].strip():
            header, body = [""], first[start:]
    elif is_unnamed and _looks_like_data(header):
        raise etx.UsageError(
            f"{path} has no header row.", "Add one, and name the text's column text.", code="bad-samples"
        )
    chose(chosen := wanted.choose(path, header, [row for _, row in body]))
    for number, row in itertools.chain(body, rows):
        if list(map(key, row)) == list(map(key, header)):  # Files that were joined.
            continue
        if len(row) > len(header):
            raise etx.UsageError(
                f"Line {number} of {path} has {len(row)} fields, and its header {len(header)}.",
                f"Put quotes round a text that holds {separator!r}.",
                code="bad-samples",
            )
        yield [row[place] if place < len(row) else "" for place in chosen.places]


def _leading(items: Iterator[Item], characters: Callable[[Item], int]) -> list[Item]:
    """Enough to tell the table's form by, and fewer if they are long."""
    taken, total = [], 0
    for item in itertools.islice(items, _SNIFFED_LINES):
        taken.append(item)
        if (total := total + characters(item)) > limits.MAX_LINE_CHARACTERS:
            break
    return taken


def _separator(head: Sequence[str], candidates: Sequence[str], wanted: Wanted) -> str:
    import clevercsv  # It takes a third of a second, which only a table should cost.

    sample = _sample(head)
    below_title = itertools.dropwhile(lambda line: not wanted.is_named_in(re.split(r'[,;|\t"]', line)), sample)
    dialect = clevercsv.Sniffer().sniff("".join(below_title) or "".join(sample), delimiters=candidates)
    separator = (dialect and dialect.delimiter) or "\t"
    if not any(map(wanted.is_named_in, csv.reader(sample, delimiter=separator))):
        # The punctuation of one long text can outweigh the rest, so a header that names the text decides.
        by_header = (
            mark for mark in candidates if any(map(wanted.is_named_in, csv.reader(sample[:1], delimiter=mark)))
        )
        separator = next(by_header, separator)
    # In a table of one column, a comma is part of the text.
    return "\t" if _has_one_column(list(csv.reader(sample, delimiter=separator)), wanted) else separator


def _sample(head: Sequence[str]) -> list[str]:
    """The lines to sniff, without a last row that is cut short."""
    whole = "".join(head)
    # CleverCSV's time grows with the square of a word's length.
    lines = io.StringIO(re.sub(r"(\w{100})\w+", r"\1", whole[:_SNIFFED_CHARACTERS])).readlines()
    if len(whole) <= _SNIFFED_CHARACTERS and len(head) < _SNIFFED_LINES:
        return lines
    quotes = itertools.accumulate(line.count('"') for line in lines[:-1])
    closed = max((number for number, count in enumerate(quotes, 1) if count % 2 == 0), default=0)
    opens_cell = re.search(r'(^|[,;|\t]) *"', lines[closed])  # Otherwise the odd mark is text, as in 5" disk.
    return lines[: closed if opens_cell else -1] or lines


def _has_one_column(rows: Sequence[Row], wanted: Wanted) -> bool:
    """By the row that names the text's column, else by most rows."""
    if named := [len(row) for row in rows if wanted.is_named_in(row)]:
        return max(named) == 1
    widths = [len(row) for row in rows if any(row)]
    return not any(width > 1 and 2 * widths.count(width) > len(widths) for width in set(widths))


def _header_position(rows: Sequence[Row], wanted: Wanted) -> int:
    """Above the header may stand a title and notes, which fill fewer cells than the table does."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = collections.Counter(filled[len(filled) // 2 :]).most_common(1)[0][0]
    wide = [index for index, count in enumerate(filled) if count >= usual]
    named = [index for index in range(min(len(rows), 20)) if wanted.is_named_in(rows[index])]
    return next((index for index in named if filled[index] >= min(usual, 2)), wide[0])


def _looks_like_data(row: Row) -> bool:
    return any(re.fullmatch(r"[-+]?[\d.,]+", cell.strip()) or len(cell.split()) > 4 for cell in row)
