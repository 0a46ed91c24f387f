"""Record which files an export reads and which programs it starts, apart from those that pip installed.

A cache key cannot foresee these. Examples are a plugin's own configuration file, a vendor's compiler, and a library
that is being edited.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

from etx_builtins.cache import keys, store


class Watch:
    """The files that one export has opened so far."""

    def __init__(self) -> None:
        own = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), store.folder())
        self._ignored = tuple(f"{place}{os.sep}" for place in (*own, "/proc", "/sys", "/dev"))
        # The checksum of each file, or None if the export wrote the file itself.
        self._seen: dict[str, str | None] = {}

    def files(self) -> dict[str, str]:
        """Return each file that was read and still exists, with its checksum at the time when it was read."""
        return {path: checksum for path, checksum in list(self._seen.items()) if checksum and os.path.exists(path)}

    def opened(self, name: Any, writes: bool = False) -> None:
        if not isinstance(name, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(name))
        if path.startswith(self._ignored):
            return
        if "__pycache__" in path:
            with contextlib.suppress(ValueError):
                self.opened(importlib.util.source_from_cache(path))
        elif writes:
            self._seen[path] = None
        elif path not in self._seen and os.path.isfile(path):
            self._seen[path] = None  # Computing the checksum opens the file, which calls this method again.
            self._seen[path] = keys.of_file(path)


_active: list[Watch] = []


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _active:
        _active[-1].opened(arguments[0], writes=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
    elif event == "ctypes.dlopen" and _active:
        _active[-1].opened(arguments[0])
    elif event == "subprocess.Popen" and _active and arguments[0] and arguments[0] != sys.executable:
        _active[-1].opened(shutil.which(arguments[0]))


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_on_audit_event)  # Python cannot remove an audit hook again.


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    """Record the files that are opened inside this context."""
    _install_audit_hook()
    _active.append(Watch())
    try:
        yield _active[-1]
    finally:
        _active.pop()
