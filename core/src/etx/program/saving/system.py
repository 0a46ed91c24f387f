"""These are the operating-system calls that a save needs."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_AT_FDCWD, _EXCHANGE = -100, 2  # The flag is the same for Linux's renameat2 and macOS's renamex_np.


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically, even a file and a folder, which no rename can. Return False if that is unsupported."""
    if sys.platform not in ("linux", "darwin"):
        return False
    library, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(library, "renameat2"):
        return not library.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _EXCHANGE)
    return hasattr(library, "renamex_np") and not library.renamex_np(one, other, _EXCHANGE)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, target)


def create(path: Path, content: bytes, mode: int | None = None) -> None:
    """Write a new file and flush it to disk. With a ``mode``, the file is never open to anyone whom that excludes."""
    first = 0o666 if mode is None else stat.S_IRUSR | stat.S_IWUSR
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, first)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if mode is not None:
        with contextlib.suppress(PermissionError):  # Not every file system has modes.
            path.chmod(mode)


def is_folder(path: Path) -> bool:
    """Tell whether ``path`` is a folder, and not a link to one."""
    return path.is_dir() and not path.is_symlink()


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Defer the signals that ask the process to stop until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (getattr(signal, name) for name in names if hasattr(signal, name))
        if signal.getsignal(number) not in (None, signal.SIG_IGN)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
