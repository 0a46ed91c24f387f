"""List the files in a user's folder. This imports no torch, so that the cache's keys can list the same files."""

from __future__ import annotations

import collections
from pathlib import Path

from etx.errors import UsageError


def files_in(folder: Path, hidden: bool = False) -> list[Path]:
    """Return the files in ``folder`` at any depth, sorted, under the names by which an export reads samples.

    Links are followed, but no folder is entered twice and a link to a folder above is ignored. A broken link is listed,
    so that its reader can report it. ``hidden`` adds the names that start with a dot, and changes no other entry.
    """
    files: list[Path] = []
    waiting, seen = collections.deque([folder]), set(folder.resolve().parents)
    while waiting:
        current = waiting.pop()
        if (real := current.resolve()) in seen:
            continue
        seen.add(real)
        try:
            for path in sorted(current.iterdir(), reverse=True):
                is_hidden = path.name.startswith(".")
                if is_hidden and not hidden:
                    continue
                if path.is_dir():
                    if path.resolve() not in real.parents:
                        (waiting.appendleft if is_hidden else waiting.append)(path)
                elif path.is_file() or not path.exists():
                    files.append(path)
        except OSError as error:
            if not any(part.startswith(".") for part in current.relative_to(folder).parts):
                raise UsageError(
                    f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions.", code="missing-file"
                ) from error
    return sorted(files)
