"""CSV and its relatives: find the header and the column that holds the text."""

from __future__ import annotations

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import etx

_TEXT_NAMES = ("text", "texts", "sentence", "sentences", "review", "content", "body", "message", "prompt", "query")
_PAIR = ("question", "context")
_SEPARATORS = [",", ";", "\t", "|"]
_SNIFFED_LINES, _SNIFFED_CHARACTERS = 200, 100_000

Row = list[str]


def read(path: Path, lines: Iterator[str], columns: Sequence[str], pairs: bool) -> Iterator[Sequence[str]]:
    import clevercsv  # It takes a third of a second, which only a table should cost.

    head = list(itertools.islice(lines, _SNIFFED_LINES))
    declared = re.fullmatch(r'"?sep=(.)"?\n?', head[0], re.IGNORECASE) if head else None  # As Excel reads it.
    head = head[1:] if declared else head
    names = {_key(name) for name in columns or (_PAIR if pairs else _TEXT_NAMES)}
    sample = io.StringIO("".join(head)[:_SNIFFED_CHARACTERS]).readlines()
    below_title = itertools.dropwhile(lambda line: not names & set(map(_key, re.split(r'[,;|\t"]', line))), sample)
    candidates = [declared[1]] if declared else _SEPARATORS
    dialect = clevercsv.Sniffer().sniff("".join(below_title) or "".join(sample), delimiters=candidates)
    separator = (dialect and dialect.delimiter) or "\t"
    if _has_one_column(list(csv.reader(sample, delimiter=separator)), names):
        separator = "\t"  # A comma in a text is then part of it.
    rows = _rows(path, itertools.chain(head, lines), separator)
    first = list(itertools.islice(rows, _SNIFFED_LINES))
    if not first:
        return
    start = _header_position([row for _, row in first], names)
    header, body = first[start][1], first[start + 1 :]
    if len(header) == 1 and not names & {_key(header[0])} and not columns and not pairs:
        # One column under no known name: a cell of several words is a text already, and one word is a header.
        if " " in header[0].strip():
            header, body = ["text"], first[start:]
    elif not names & set(map(_key, header)) and not columns and _looks_like_data(header):
        raise etx.UsageError(
            f"{path} has no header row.", "Add one, and name the text's column text.", code="bad-samples"
        )
    chosen = choose(path, header, [row for _, row in body], columns, pairs)
    for number, row in itertools.chain(body, rows):
        if list(map(_key, row)) == list(map(_key, header)):  # Files that were joined.
            continue
        if len(row) > len(header):
            raise etx.UsageError(
                f"Line {number} of {path} has {len(row)} fields, and its header {len(header)}.",
                f"Put quotes round a text that holds {separator!r}.",
                code="bad-samples",
            )
        yield [row[index] if index < len(row) else "" for index in chosen]


def _rows(path: Path, lines: Iterator[str], separator: str) -> Iterator[tuple[int, Row]]:
    """Rows that are not blank, with their line numbers and without empty cells at the end."""
    # Tab-separated files are often written with no quoting, so that a quotation mark is just text.
    source = map(_quoted_if_stray, lines) if separator == "\t" else lines
    reader = csv.reader(source, delimiter=separator, skipinitialspace=separator != "\t", strict=True)
    try:
        for row in reader:
            while row and not row[-1].strip():
                row.pop()
            if row:
                yield reader.line_num, row
    except csv.Error as error:
        raise etx.UsageError(
            f"Line {reader.line_num} of {path} is not valid: {error}.", "Check its quotes.", code="bad-samples"
        ) from None


def _quoted_if_stray(line: str) -> str:
    def cell(text: str) -> str:
        closes_early = re.match(r'"([^"]|"")*"[^"]', text)
        return '"' + text.replace('"', '""') + '"' if closes_early else text

    return "\t".join(map(cell, line.rstrip("\n").split("\t"))) + "\n"


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.strip().lower())


def _has_one_column(rows: Sequence[Row], names: set[str]) -> bool:
    """By the row that names the text's column, else by most rows."""
    if named := [len(row) for row in rows if names & set(map(_key, row))]:
        return max(named) == 1
    widths = [len(row) for row in rows if any(row)]
    return not any(width > 1 and 2 * widths.count(width) > len(widths) for width in set(widths))


def _header_position(rows: Sequence[Row], names: set[str]) -> int:
    """Above the header may stand a title and notes, which fill fewer cells than the table does."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = collections.Counter(filled[len(filled) // 2 :]).most_common(1)[0][0]
    wide = [index for index, count in enumerate(filled) if count >= usual]
    named = [index for index in range(min(len(rows), 20)) if names & set(map(_key, rows[index]))]
    return next((index for index in named if filled[index] >= min(usual, 2)), wide[0])


def _looks_like_data(row: Row) -> bool:
    return any(re.fullmatch(r"[-+]?[\d.,]+", cell.strip()) or len(cell.split()) > 4 for cell in row)


def choose(path: Path, header: Row, rows: Sequence[Row], columns: Sequence[str], pairs: bool) -> list[int]:
    """The positions of the columns asked for, else of the one with a usual name, else of the only one with prose."""
    keys, listed = list(map(_key, header)), ", ".join(filter(None, map(str.strip, header)))
    how = f"Choose with -M text_column={'QUESTION,CONTEXT' if pairs else 'NAME'}. The columns are: {listed}."
    if wanted := columns or (_PAIR if pairs else ()):
        for name in wanted:
            if keys.count(_key(name)) != 1:
                raise etx.UsageError(
                    f"{path} has {'several columns' if _key(name) in keys else 'no column'} {name}.",
                    how,
                    code="bad-samples",
                )
        return [keys.index(_key(name)) for name in wanted]

    def is_prose(index: int) -> bool:
        cells = [row[index] for row in rows if index < len(row) and row[index].strip()]
        return 2 * sum(len(re.findall(r"[^\W\d_]{2,}", cell)) > 1 and " " in cell.strip() for cell in cells) > len(
            cells
        )

    places = range(len(keys))
    candidates = (
        [index for index in places if keys[index] == "text"]
        or [index for index in places if keys[index] in _TEXT_NAMES]
        or [index for index in places if len(keys) == 1 or is_prose(index)]
    )
    if len(candidates) != 1:
        found = " or ".join(header[index].strip() for index in candidates)
        raise etx.UsageError(
            f"The text column of {path} is ambiguous{f': it could be {found}' if found else ''}.",
            how,
            code="bad-samples",
        )
    return candidates
