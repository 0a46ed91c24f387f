"""Find the files of one kind."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import etx

ARRAYS = (".npy", ".npz", ".pt", ".safetensors")
_LITTER = ("thumbs.db", "desktop.ini", "__macosx")


def find(
    path: Path, kind: str, suffixes: Sequence[str], context: etx.Context, expected: Sequence[str] = ()
) -> list[Path] | None:
    """None where there are arrays to read instead. Files with the ``expected`` suffixes are left out in silence.

    A folder's files come in a fixed order that is unrelated to their names, so that the first few hundred of a
    folder sorted by class are not all of one class.
    """
    every = visible(path) if path.is_dir() else [path]
    found = [file for file in every if file.suffix.lower() in suffixes]
    if not found and any(file.suffix.lower() in ARRAYS for file in every):
        return None
    if not found:
        raise etx.UsageError(
            f"The model takes {kind}, and {path} has none.", f"Give {', '.join(suffixes)} files.", code="bad-samples"
        )
    if others := sorted(file.name for file in every if file.suffix.lower() not in (*suffixes, *expected)):
        named = f"{', '.join(others[:5])}{f' and {len(others) - 5} more' if len(others) > 5 else ''}"
        count = f"{len(others):,} files among the samples were" if others[1:] else "1 file among the samples was"
        private = f"In {path.name or 'the folder'}: {named}."
        context.warn(f"{count} left out, as not {kind}.", code="samples-ignored", private=private)
    return sorted(found, key=lambda file: hashlib.sha256(os.fsencode(file.relative_to(path).as_posix())).digest())


def visible(folder: Path) -> list[Path]:
    """Return the folder's files, without hidden ones and those that an operating system leaves behind."""
    return [
        file
        for file in etx.files_in(folder)
        if not any(part.lower() in _LITTER for part in file.relative_to(folder).parts)
    ]
