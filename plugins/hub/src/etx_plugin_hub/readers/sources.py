"""The items of a file or a folder, with their labels if a metric needs them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import etx
from etx_plugin_hub.readers import audio, boxes, files, labels, text
from etx_plugin_hub.readers.columns import LABEL_NAMES, Wanted

# What a metric may take that needs labels.
_LABELLED = ("classes", "text", "outputs")


@dataclass(frozen=True)
class Source:
    """``read(file, label, context)`` yields a file's items; its errors call the file or its folder ``label``.

    Texts have ``wanted``, their columns, and their labels in the same files.
    """

    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Path, str, etx.Context], Iterable[Any]]
    wanted: Wanted | None = None
    # In place of ``read`` where a label is of all that the file holds, as a transcript is.
    read_whole: Callable[[Path, str, etx.Context], Iterable[Any]] | None = None

    def items(
        self, path: Path, context: etx.Context, scored_as: str | None, column: str | None
    ) -> Iterator[tuple[Any, Any]] | None:
        """None where there are arrays to read instead. ``column`` is the one that the user named for labels."""
        found = files.find(
            path,
            self.name,
            self.suffixes,
            context,
            (*labels.SUFFIXES, *[".json"][: scored_as == "boxes"]) if scored_as else (),
        )
        if found is None:
            return None
        name = path.name or "the folder"
        if scored_as == "boxes" and not self.wanted:
            annotated = boxes.of_files(path, found).items()
            return ((item, label) for file, label in annotated for item in self.read(file, name, context))
        if scored_as not in _LABELLED:
            return ((item, None) for file in found for item in self.read(file, name, context))
        # Only classes are spread: texts keep the order in which calibration reads them.
        ordered: Any = etx.spread_classes if scored_as != "text" else list
        if self.wanted:
            wanted = replace(self.wanted, labels=[column] if column else LABEL_NAMES)
            return iter(ordered(pair for file in found for pair in _labelled_texts(file, path, context, wanted)))
        by_file = ordered(labels.of_files(path, found, scored_as, column, context).items())
        read = self.read_whole if self.read_whole and scored_as == "text" else self.read
        return ((item, label) for file, label in by_file for item in read(file, name, context))


def of_audio(rate: int) -> Source:
    return Source(
        "audio",
        audio.SUFFIXES,
        lambda file, *_: audio.read(file, rate),
        read_whole=lambda file, *_: audio.read(file, rate, whole=True),
    )


def within(
    recordings: Iterable[tuple[Any, Any]], most: int, remedy: str, context: etx.Context
) -> Iterator[tuple[Any, Any]]:
    """Those of at most ``most`` values. A recording that was cut would be scored against words that it lacks."""
    is_empty = True
    for waveform, transcript in recordings:
        if len(waveform) <= most:
            is_empty = False
            yield waveform, transcript
        else:
            message = f"Recordings of more than the model's {most:,} values were left out of the metric. {remedy}"
            context.warn(message, code="samples-ignored")
    if is_empty:
        raise etx.UsageError(f"Every recording has more than the model's {most:,} values.", remedy, code="bad-samples")


def of_texts(wanted: Wanted) -> Source:
    return Source("text", text.SUFFIXES, functools.partial(text.read, wanted=wanted), wanted)


def _labelled_texts(file: Path, root: Path, context: etx.Context, wanted: Wanted) -> Iterator[tuple[Any, str]]:
    name = root.name or "the folder"
    if file.suffix.lower() != ".txt" or wanted.names:
        yield from ((row[:-1], row[-1]) for row in text.read(file, name, context, wanted))
    elif folder := labels.class_folder(file, root):
        yield from ((item, folder) for item in text.read(file, name, context, replace(wanted, labels=())))
    else:
        raise etx.UsageError(
            f"The metric needs labels, and {file} has only texts.",
            "Give a table with the columns text and label, or a folder of .txt files for each class.",
            code="no-labels",
        )
