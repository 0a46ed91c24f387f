"""The file in which ``etx explain`` saves the part of a model that fails."""

from __future__ import annotations

import contextlib
import itertools
import os
import zipfile
from pathlib import Path

import etx

# An extra file in the archive, which tells a reproducer from a model of the user's.
MARK = "etx-reproducer"


def _is_reproducer(path: Path) -> bool:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith(f"/{MARK}") for name in archive.namelist())
    return False


# It holds the values of a sample.
KIND = etx.FileKind(
    description="a reproducer of etx", recognizes=_is_reproducer, default_name="reproducer.pt2", is_private=True
)


def destination(given: str | None, model: str) -> Path:
    """Unless the user names the file, none is overwritten."""
    if given is None:
        names = (Path(f"reproducer{f'-{number}' if number > 1 else ''}.pt2") for number in itertools.count(1))
        return next(path for path in names if not os.path.lexists(path))
    if not given.endswith((".pt2", "/", os.sep)):
        raise etx.UsageError(
            f"The reproducer cannot be saved as {given}.", "Name a new file that ends in .pt2.", code="cannot-write"
        )
    return KIND.destination(given, [model])
