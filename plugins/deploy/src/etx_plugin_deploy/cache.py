"""Make a folder once, under a lock, and keep it beside etx's other caches."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs

import etx

Progress = Callable[[str], None]
_LISTING = "sizes.json"


def root() -> Path:
    given = os.environ.get("ETX_CACHE_DIR")
    return (Path(given).expanduser() if given else platformdirs.user_cache_path("etx")).absolute() / "deploy"


def digest(*parts: Path | str) -> str:
    """Return a short checksum of texts and files.

    A file counts by its path, its size and the time of its last change.
    """
    facts = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) if isinstance(p, Path) else p for p in parts]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def made(name: str, make: Callable[[Path], None], progress: Progress) -> Path:
    """Return the folder that ``make`` fills. If it has lost a file or was never finished, it is made again."""
    folder = root() / name
    if _is_whole(folder):
        return folder
    import filelock  # Importing it would slow every listing.

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(f"{folder}.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            progress("Waiting for the same build elsewhere")
            lock.acquire()
        try:
            if not _is_whole(folder):
                _make(folder, make)
        finally:
            lock.release()
    except OSError as error:
        raise etx.UnavailableError(
            f"Could not make {folder}: {error}.", "Set ETX_CACHE_DIR to a folder that has room.", code="cannot-write"
        ) from error
    return folder


def _make(folder: Path, make: Callable[[Path], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        make(folder)
        sizes = {str(path.relative_to(folder)): path.stat().st_size for path in etx.files_in(folder, hidden=True)}
        (folder / _LISTING).write_text(json.dumps(sizes))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / _LISTING).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
