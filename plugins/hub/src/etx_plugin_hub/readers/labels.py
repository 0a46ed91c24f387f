"""The labels of images and recordings: from a table, from transcripts beside them, or from their folders' names."""

from __future__ import annotations

import collections
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import etx
from etx_plugin_hub.readers import files, text
from etx_plugin_hub.readers.columns import LABEL_NAMES, Takes, Wanted

# The files that may hold labels.
SUFFIXES = (*text.SUFFIXES, ".lab")
_TRANSCRIPTS = (".txt", ".lab")
_TRANSCRIPT_NAMES = ("transcription", "transcript", "text", "sentence")


def of_files(root: Path, found: Sequence[Path], kind: str, column: str | None, context: etx.Context) -> dict[Path, str]:
    """A label for each of ``found``, which are in ``root``. ``kind`` is what the metrics take."""
    every = files.visible(root) if root.is_dir() else [file for file in root.parent.iterdir() if file.stem == root.stem]
    texts = sorted(file for file in every if file.suffix.lower() in _TRANSCRIPTS) if kind != "classes" else []
    tables = sorted(file for file in every if file.suffix.lower() in set(SUFFIXES).difference(_TRANSCRIPTS))
    named = [table for table in tables if column or re.search("metadata|label|trans", table.stem, re.IGNORECASE)]
    listed = _Listed(found)
    if not named and (labels := _of_transcripts(found, texts, listed)):
        return _complete(found, labels, "transcript", "Put it beside it, under the same name with .txt")
    folders = {file: folder for file in found if (folder := class_folder(file, root))} if kind != "text" else {}
    if tables and (named or len(set(folders.values())) < 2):
        usual = (*_TRANSCRIPT_NAMES, *LABEL_NAMES) if kind == "text" else (*LABEL_NAMES, *_TRANSCRIPT_NAMES)
        wanted = Wanted(takes=Takes.FILE, labels=[column] if column else usual)
        for table in named or tables:
            listed.add(table, text.read(table, table.name, context, wanted))
        return _complete(found, listed.labels, f"row in {(named or tables)[0].name}", "Add one")
    if folders:
        return _complete(found, folders, "class folder", "Move it into one")
    how = "Put the files in a folder for each class" if kind != "text" else "Put a.txt beside a.wav, with what is said"
    raise etx.UsageError(
        f"The metric needs {'transcripts' if kind == 'text' else 'labels'}, and {root} has none.",
        f"{how}, or add a metadata.csv with the columns file_name and {'text' if kind == 'text' else 'label'}.",
        code="no-labels",
    )


def class_folder(file: Path, root: Path) -> str | None:
    parts = file.relative_to(root).parts
    return parts[0] if len(parts) > 1 else None


def _complete(found: Sequence[Path], labels: Mapping[Path, str], what: str, remedy: str) -> dict[Path, str]:
    if missing := sorted(set(found).difference(labels)):
        raise etx.UsageError(
            f"{missing[0]} has no {what}: there are {len(labels)} labels for {len(found)} files.",
            f"{remedy}, or remove the file.",
            code="bad-labels",
        )
    return {file: labels[file] for file in found}


def _of_transcripts(found: Sequence[Path], texts: Sequence[Path], listed: _Listed) -> dict[Path, str]:
    """Each in a file of its recording's name, or as in LibriSpeech, on a line that starts with that name."""
    owners, labels, others = collections.defaultdict(list), dict[Path, str](), []
    for file in found:
        for name in (file, file.with_suffix("")):
            owners[_key(name)].append(file)
    for path in texts:
        if own := owners.get(_key(path.with_suffix(""))):
            if not (said := unicodedata.normalize("NFC", " ".join("".join(text.lines_of(path)).split()))):
                raise etx.UsageError(f"The transcript {path} is empty.", "Write what is said.", code="bad-labels")
            labels |= dict.fromkeys(own, said)
        elif "trans" in path.name.lower():
            listed.add(path, _named_lines(path))
        elif not re.match("readme|licen[cs]e|notes", path.name, re.IGNORECASE):
            others.append(path)
    labels = listed.labels | labels
    folders = {file.parent for file in labels}
    if (lone := [path for path in others if path.parent in folders]) and len(labels) == len(found):
        raise etx.UsageError(
            f"The transcript {lone[0]} has no recording: there are {len(labels) + len(lone)} for {len(found)} files.",
            "Add the recording, or remove the transcript.",
            code="bad-labels",
        )
    return labels


def _named_lines(path: Path) -> Iterator[Sequence[str]]:
    for number, line in enumerate(text.lines_of(path), 1):
        line = unicodedata.normalize("NFC", line.replace("\xa0", " ").strip())
        parts = re.split(r"\s*[\t|]\s*" if re.search(r"[\t|]", line) else r"\s+", line, maxsplit=1)
        if line and (len(parts) < 2 or re.search(r"[\t|]", parts[1])):
            raise etx.UsageError(
                f"Line {number} of {path} is not a recording's name and then its text.",
                "Correct it, or give a metadata.csv with a header.",
                code="bad-labels",
            )
        yield from [parts] if line else []


class _Listed:
    """The ``labels`` that tables give. A row names a file by the end of its path, with or without the suffix."""

    def __init__(self, found: Sequence[Path]) -> None:
        self.labels: dict[Path, str] = {}
        self._known: dict[Path, dict[str, set[Path]]] = {}
        self._below = collections.defaultdict(list)
        for file in found:
            for folder in file.parents:
                self._below[folder].append(file)

    def add(self, source: Path, rows: Iterable[Sequence[str]]) -> None:
        known = self._names_below(source.parent)
        for name, label in rows:
            path = Path(name.replace("\\", "/"))
            matches = known.get(_key(path), set())
            if len(matches := matches & {source.parent / path} or matches) != 1:
                problem = "are several such files" if matches else "is no such file"
                raise etx.UsageError(
                    f"{source} has a label for {name}, and there {problem}.",
                    "Give its path from that folder, or remove the row.",
                    code="bad-labels",
                )
            if self.labels.setdefault(next(iter(matches)), label) != label:
                raise etx.UsageError(
                    f"With {source} there are two labels for {name}.", "Remove one.", code="bad-labels"
                )

    def _names_below(self, folder: Path) -> dict[str, set[Path]]:
        """LibriSpeech has a table for each chapter, so a folder's names are gathered once, and from its files alone."""
        if folder not in self._known:
            known = self._known[folder] = collections.defaultdict(set)
            for file in self._below[folder]:
                parts = file.parts[len(folder.parts) :]
                for ending in (Path(*parts[start:]) for start in range(len(parts))):
                    known[_key(ending)].add(file)
                    known[_key(ending.with_suffix(""))].add(file)
        return self._known[folder]


def _key(path: Path) -> str:
    return unicodedata.normalize("NFC", path.as_posix()).casefold()
