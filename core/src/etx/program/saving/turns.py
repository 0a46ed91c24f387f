"""Saves to the same name run one at a time. Each holds a lock, which also shows a later save whether it was killed."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from etx.errors import EtxError
from etx.program.saving import system
from etx.program.saving.switch import Switch

_T = TypeVar("_T")
_HIDDEN = re.compile(r"(\.etx-[0-9a-f]{8})(-[0-9]+\.(new|old)|\.lock)")
_OLD_SECONDS = 3600
# A reader that finds inconsistent files waits this long for a running save to end.
_PATIENCE_SECONDS = 60


@contextlib.contextmanager
def taken(folder: Path, name: str, timeout: float = -1) -> Iterator[None]:
    """Hold the lock for ``name`` in ``folder``, after waiting for other saves and cleaning up after killed ones."""
    with _locked(folder, _prefix(name), timeout) as is_held:
        if is_held:
            _clear(folder, _prefix(name))
        tidy(folder, but=_prefix(name) if is_held else "")
        yield


def hidden_folder(folder: Path, name: str) -> Path:
    """Return a new hidden path, which no other save removes while the lock for ``name`` is held."""
    return folder / f"{_prefix(name)}-{secrets.randbits(32)}.new"


def is_hidden(path: Path) -> bool:
    return bool(_HIDDEN.fullmatch(path.name))


def tidy(folder: Path, but: str = "") -> None:
    """Finish or undo the saves in ``folder`` that were killed."""
    for prefix in {found[1] for path in folder.glob(".etx-*") if (found := _HIDDEN.fullmatch(path.name))} - {but}:
        with contextlib.suppress(OSError):  # The save has just ended, or is another user's.
            paths = list(folder.glob(f"{prefix}*"))
            # Files without a lock, and a lock without files, may belong to a live save. Only their age can tell.
            if _lock_path(folder, prefix) in paths and len(paths) > 1:
                with _locked(folder, prefix, timeout=0) as is_held:
                    if is_held:
                        _clear(folder, prefix)
            elif all(time.time() - path.lstat().st_mtime > _OLD_SECONDS for path in paths):
                with _locked(folder, prefix, timeout=0) as is_held:
                    if is_held or not _lock_path(folder, prefix).exists():
                        _clear(folder, prefix)


def read_whole(path: Path, read: Callable[[], _T], is_whole: Callable[[_T], bool]) -> _T:
    """Return ``read()``. If it finds the files of ``path`` inconsistent, call it again while no save is running."""
    if path.is_symlink():
        tidy(path.parent)
    with contextlib.suppress(EtxError):
        if is_whole(found := read()):
            return found
    with taken(path.parent, path.name, _PATIENCE_SECONDS) if path.parent.is_dir() else contextlib.nullcontext():
        return read()


def is_taken(path: Path) -> bool:
    """Tell whether a save of ``path`` is running, or was killed."""
    return _lock_path(path.parent, _prefix(path.name)).exists()


def _prefix(name: str) -> str:
    return f".etx-{zlib.crc32(os.fsencode(name.casefold())):08x}"


def _lock_path(folder: Path, prefix: str) -> Path:
    return folder / f"{prefix}.lock"


@contextlib.contextmanager
def _locked(folder: Path, prefix: str, timeout: float) -> Iterator[bool]:
    import filelock

    path = _lock_path(folder, prefix)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=timeout)
    except (filelock.Timeout, PermissionError):
        pass
    except (OSError, NotImplementedError):  # Not every file system has locks.
        with contextlib.suppress(OSError):
            path.unlink()
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):  # Remove it while it is held, so that a waiter creates a new one.
                path.unlink()
            lock.release()


def _clear(folder: Path, prefix: str) -> None:
    for path in filter(is_hidden, list(folder.glob(f"{prefix}-*"))):
        with contextlib.suppress(OSError):
            if system.is_folder(path):
                Switch(path).settle()
            else:
                path.unlink()
