"""Read the wanted columns of a table: a CSV file, or one with semicolons, tabs or bars."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import etx
from etx_plugin_hub import limits
from etx_plugin_hub.readers import rows
from etx_plugin_hub.readers.columns import Choice, Row, Wanted, key

_SEPARATORS = [",", ";", "\t", "|"]
# The header is looked for in the first lines, and the columns are chosen by the first rows.
_HEADER_LINES, _FIRST_ROWS = 20, 200
# CleverCSV's time grows with the square of a word's length, so it is not shown longer lines.
_LONGEST_SNIFFED = 2000

Item = TypeVar("Item")


def read(path: Path, lines: Iterator[str], wanted: Wanted, chose: Callable[[Choice], None]) -> Iterator[Sequence[str]]:
    """Yield the wanted cells of each row. ``chose`` is told which columns those are."""
    head = _leading(lines, len)
    if declared := head and re.fullmatch(r'"?sep=(.)"?\n?', head[0], re.IGNORECASE):  # Excel reads this line too.
        separator, head[0] = declared[1], "\n"
    else:
        separator = _separator(head, wanted)
    numbered = rows.read(path, itertools.chain(head, lines), separator)
    if not (first := _leading(numbered, lambda item: sum(map(len, item[1])))):
        return
    start = _header_position([row for _, row in first], wanted)
    header, body = first[start][1], first[start + 1 :]
    is_unnamed = not wanted.names and not wanted.is_named_in(header)
    if is_unnamed and len(header) == 1 and not wanted.needs_pair:
        # In one column under no known name, a first cell of several words is a text, and one word is a header.
        if " " in header[0].strip():
            header, body = [""], first[start:]
    elif is_unnamed and _looks_like_data(header, [row for _, row in body]):
        remedy = "Add one, and name the text's column text. If each line is a text, name the file .txt."
        raise etx.UsageError(f"{path} has no header row.", remedy, code="bad-samples")
    chose(chosen := wanted.choose(path, header, [row for _, row in body]))
    for number, row in itertools.chain(body, numbered):
        if list(map(key, row)) == list(map(key, header)):  # Files that were joined.
            continue
        if len(row) > len(header):
            raise etx.UsageError(
                f"Line {number} of {path} has {len(row)} fields, and its header {len(header)}.",
                f"Put quotes round a text that holds {separator!r}. If each line is a text, name the file .txt.",
                code="bad-samples",
            )
        yield [row[place] if place < len(row) else "" for place in chosen.places]


def _leading(items: Iterator[Item], characters: Callable[[Item], int]) -> list[Item]:
    """Take the first 200 items, or fewer if they are long."""
    taken, total = [], 0
    for item in itertools.islice(items, _FIRST_ROWS):
        taken.append(item)
        if (total := total + characters(item)) > limits.MAX_LINE_CHARACTERS:
            break
    return taken


def _separator(head: Sequence[str], wanted: Wanted) -> str:
    """Return the separator that stands beside a known column's name, or else the one that CleverCSV finds."""
    top = [line.replace('"', "") for line in head[:_HEADER_LINES]]
    marks = [mark for mark in _SEPARATORS if any(mark in line and wanted.is_named_in(line.split(mark)) for line in top)]
    if len(marks) == 1:
        return marks[0]
    if not marks and any(wanted.is_named_in([line]) for line in top):
        return "\t"  # The table has one column, so its commas are text.
    import clevercsv  # The import takes a third of a second, which only such a table should cost.

    sample = "".join(line for line in head if len(line) <= _LONGEST_SNIFFED)
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=marks or _SEPARATORS)
    return (dialect and dialect.delimiter) or "\t"


def _header_position(rows: Sequence[Row], wanted: Wanted) -> int:
    """Find the header below any title and notes, which fill fewer cells than the table's rows do."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = collections.Counter(filled[len(filled) // 2 :]).most_common(1)[0][0]
    wide = [index for index, count in enumerate(filled) if count >= usual]
    named = [index for index in range(min(len(rows), _HEADER_LINES)) if wanted.is_named_in(rows[index])]
    return next((index for index in named if filled[index] >= min(usual, 2)), [*named, *wide][0])


def _looks_like_data(row: Row, below: Sequence[Row]) -> bool:
    """A header has no number and no sentence, and most rows below it have several cells too."""
    is_alone = len(row) > 1 and 2 * sum(len(other) == 1 for other in below) > len(below)
    return is_alone or any(re.fullmatch(r"[-+]?[\d.,]+", cell.strip()) or len(cell.split()) > 4 for cell in row)
