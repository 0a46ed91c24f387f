"""Write a bundle's folder, so that nothing of the user's is lost."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import etx

# By the path in the bundle: the content, or a file to copy.
Files = Mapping[str, bytes | str | Path]


def check(destination: Path, force: bool) -> None:
    nearest = next(path for path in (destination.absolute(), *destination.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise etx.UsageError(
            f"Cannot write {destination}: {nearest} is not a writable folder.",
            "Choose another place.",
            code="cannot-write",
        )
    if not force and destination.is_dir() and any(destination.iterdir()):
        raise etx.UsageError(
            f"{destination} exists, and is not empty.",
            "Choose another folder, or add --force to replace the bundle's files there and keep all others.",
            code="cannot-write",
        )


def write(destination: Path, files: Files, force: bool) -> None:
    """Every file is written aside first, so that a full disk leaves the folder as it was."""
    check(destination, force)
    for name in files:
        path = destination / name
        if path.is_dir() or any(parent.is_file() for parent in path.parents):
            raise etx.UsageError(
                f"Cannot write {path}: a file or a folder is in the way.", "Move that away.", code="cannot-write"
            )
    try:
        beside = destination if destination.exists() else destination.parent
        beside.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".etx-bundle-", dir=beside) as scratch:
            staged = Path(scratch, "bundle")
            for name, content in files.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, Path):
                    shutil.copyfile(content, staged / name)
                else:
                    (staged / name).write_bytes(content.encode() if isinstance(content, str) else content)
            if not destination.exists():
                staged.rename(destination)
                return
            for name in files:
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).replace(destination / name)
    except OSError as error:
        raise etx.ExportError(
            f"Could not write {destination}: {error.strerror or error}.",
            "Free some space, or choose another place.",
            code="cannot-write",
        ) from error
