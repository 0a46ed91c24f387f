"""The hidden files of a save. It holds a lock while it runs, by which a later save tells whether it was killed."""

from __future__ import annotations

import collections
import contextlib
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

_NAME = re.compile(r"(\.etx-[0-9a-f]{8})(-[0-9]+\.(new|old)|\.lock)")
_OLD_SECONDS = 3600


@contextlib.contextmanager
def reserved(folder: Path) -> Iterator[str]:
    """A prefix for files in ``folder``, named ``PREFIX-N.new`` or ``PREFIX-N.old``, that no other save will remove."""
    import filelock

    remove_stale(folder)
    prefix = f".etx-{secrets.token_hex(4)}"
    path = folder / f"{prefix}.lock"
    lock = filelock.FileLock(path)
    try:
        try:
            lock.acquire()
        except (OSError, NotImplementedError):  # Not every file system has locks.
            path.unlink(missing_ok=True)
        yield prefix
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            path.unlink()


def remove_stale(folder: Path) -> None:
    saves = collections.defaultdict(list)
    for path in folder.glob(".etx-*"):
        if found := _NAME.fullmatch(path.name):
            saves[found[1]].append(path)
    for prefix, paths in saves.items():
        with contextlib.suppress(OSError, NotImplementedError):  # It is running, has just ended, or is another user's.
            _remove_if_stale(folder / f"{prefix}.lock", paths)


def _remove_if_stale(lock: Path, paths: Sequence[Path]) -> None:
    import filelock

    has_lock = lock.exists()
    # Only age can tell for files with no lock, and for a lock with no files, which may be about to be taken.
    if not has_lock or paths == [lock]:
        if time.time() - max(path.stat().st_mtime for path in paths) < _OLD_SECONDS:
            return
    with filelock.FileLock(lock, timeout=0) if has_lock else contextlib.nullcontext():
        for path in set(paths) - {lock}:
            path.unlink(missing_ok=True)
    lock.unlink(missing_ok=True)
