"""Which of a table's columns hold the text, or the pair of texts, and which the label."""

from __future__ import annotations

import enum
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import etx

Row = list[str]


class Takes(enum.Enum):
    """What a model makes one input of."""

    TEXT = enum.auto()
    #: A classifier, whose configuration does not tell which.
    TEXT_OR_PAIR = enum.auto()
    #: A reranker or an entailment model. It still takes one text, as a regression model with one output must.
    USUALLY_PAIR = enum.auto()
    QUESTION_AND_CONTEXT = enum.auto()
    #: The name of an image or a recording, in a table of their labels.
    FILE = enum.auto()


_TEXT_NAMES = ("text", "texts", "sentence", "sentences", "review", "content", "body", "message", "prompt", "query")
_FILE_NAMES = ("file name", "filename", "file", "path", "file path", "filepath", "audio", "image", "name", "id")
LABEL_NAMES = ("label", "labels", "class", "category", "target", "sentiment", "reference", "summary", "translation")
_QUESTIONS = tuple(itertools.product(("question", "query"), ("context", "passage", "paragraph", "document")))
_CLEAR_PAIRS = (
    ("text", "textpair"),
    ("premise", "hypothesis"),
    *((stem + a, stem + b) for stem in ("sentence", "sent", "text", "question") for a, b in ("12", "ab")),
    *_QUESTIONS,
)
# Beside these, the first or the second alone is often what a classifier is to read.
_LIKELY_PAIRS = (
    *itertools.product(
        ("query", "question", "anchor", "prompt"),
        ("doc", "text", "sentence", "content", "body", "answer", "response", "candidate", "positive", "pos"),
    ),
    ("claim", "evidence"),
)
_PAIRS = {
    Takes.TEXT: (),
    Takes.FILE: (),
    Takes.TEXT_OR_PAIR: _CLEAR_PAIRS,
    Takes.USUALLY_PAIR: _CLEAR_PAIRS + _LIKELY_PAIRS,
    Takes.QUESTION_AND_CONTEXT: _QUESTIONS,
}


@dataclass(frozen=True)
class Choice:
    """The ``names`` of the columns that are read, their ``places``, and the other columns that hold prose."""

    places: list[int]
    names: list[str]
    other_prose: list[str]


@dataclass(frozen=True)
class Wanted:
    """``names`` are the columns that the user asked for, if any. The first of ``labels`` that it has is read too."""

    names: Sequence[str] = ()
    takes: Takes = Takes.TEXT
    labels: Sequence[str] = ()

    @property
    def needs_pair(self) -> bool:
        return self.takes is Takes.QUESTION_AND_CONTEXT

    def is_named_in(self, cells: Iterable[str]) -> bool:
        """Whether these cells read as a header. Half a pair does not: ``positive`` is also a label."""
        keys = list(map(key, cells))
        usual = _FILE_NAMES if self.takes is Takes.FILE else _TEXT_NAMES
        single = self.names or (_QUESTIONS[0] if self.needs_pair else usual)
        return not set(map(key, single)).isdisjoint(keys) or (not self.names and bool(self._pairs(keys)))

    def choose(self, path: Path, header: Row, rows: Sequence[Row]) -> Choice:
        """Those asked for, else a usual pair, else the one with a usual name, else the only one with prose."""
        keys, listed = list(map(key, header)), ", ".join(filter(None, map(str.strip, header)))
        form = {Takes.QUESTION_AND_CONTEXT: "QUESTION,CONTEXT", Takes.USUALLY_PAIR: "FIRST,SECOND"}
        how = f"Choose with -M text_column={form.get(self.takes, 'NAME')}. The columns are: {listed}."
        prose = [place for place in range(len(keys)) if _is_prose(_cells(rows, place))]
        if self.takes is Takes.FILE:
            if not (places := [keys.index(name) for name in _FILE_NAMES if name in keys][:1]):
                raise etx.UsageError(
                    f"{path} has no column of file names.",
                    f"Name it file_name. The columns are: {listed}.",
                    code="bad-labels",
                )
        elif names := self.names or self.pair(header, rows) or (_QUESTIONS[0] if self.needs_pair else ()):
            for name in names:
                if keys.count(key(name)) != 1:
                    raise etx.UsageError(
                        f"{path} has {'several columns' if key(name) in keys else 'no column'} {name}.",
                        how,
                        code="bad-samples",
                    )
            places = [keys.index(key(name)) for name in names]
        else:
            places = (
                [place for place, name in enumerate(keys) if name == "text"]
                or [place for place, name in enumerate(keys) if name in _TEXT_NAMES]
                or ([0] if len(keys) == 1 else prose)
            )
            if len(places) != 1:
                found = " or ".join(header[place].strip() for place in places)
                raise etx.UsageError(
                    f"The text column of {path} is ambiguous{f': it could be {found}' if found else ''}.",
                    how,
                    code="bad-samples",
                )
        places += [self._label(path, keys, places, listed)] if self.labels else []
        others = [header[place].strip() for place in prose if place not in places]
        return Choice(places, [header[place].strip() for place in places], others)

    def _label(self, path: Path, keys: Row, taken: Sequence[int], listed: str) -> int:
        free = [name if place not in taken else "" for place, name in enumerate(keys)]
        name = next((name for name in map(key, self.labels) if name in free), None)
        if name is None or free.count(name) > 1:
            problem = f"several columns {name}" if name else f"no column {self.labels[0]}"
            raise etx.UsageError(
                f"The metric needs labels, and {path} has {problem}.",
                f"Choose with -M label_column=NAME. The columns are: {listed}.",
                code="bad-labels" if name else "no-labels",
            )
        return free.index(name)

    def _pairs(self, keys: Row) -> list[Row]:
        """The usual pairs among ``keys``, as they are spelled there, the likeliest first."""
        spelled = {name.replace(" ", ""): name for name in keys}
        return [[spelled[name] for name in pair] for pair in _PAIRS[self.takes] if spelled.keys() >= set(pair)]

    def pair(self, header: Row, rows: Sequence[Row]) -> Row | None:
        """The usual pair that the model is to read, if the table has one."""
        keys = list(map(key, header))
        for pair in self._pairs(keys):
            has_own_text = self.takes is Takes.TEXT_OR_PAIR and set(keys).difference(pair).intersection(_TEXT_NAMES)
            if not has_own_text and not any(_is_numbers(_cells(rows, keys.index(name))) for name in pair):
                return pair
        return None


def key(name: str) -> str:
    """A column's name, however it is spelled."""
    return re.sub(r"[\s_-]+", " ", name.strip().lower())


def _cells(rows: Sequence[Row], place: int) -> Row:
    return [row[place].strip() for row in rows if place < len(row) and row[place].strip()]


def _is_numbers(cells: Row) -> bool:
    return bool(cells) and all(re.fullmatch(r"[-+]?[\d.,]+", cell) for cell in cells)


def _is_prose(cells: Row) -> bool:
    def has_two_words(cell: str) -> bool:
        return " " in cell and len(list(itertools.islice(re.finditer(r"[^\W\d_]{2,}", cell), 2))) == 2

    return 2 * sum(map(has_two_words, cells)) > len(cells)
