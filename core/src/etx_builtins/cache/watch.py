"""Note which files an export reads and which programs it starts, apart from what pip installed.

A key cannot foresee those: a plugin's own configuration file, a vendor's compiler, a library that is being edited.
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
    def __init__(self) -> None:
        own = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), store.folder())
        self._ignored = tuple(f"{place}{os.sep}" for place in (*own, "/proc", "/sys", "/dev"))
        # None for a file that the export wrote itself.
        self._seen: dict[str, str | None] = {}

    def files(self) -> dict[str, str]:
        """Each with its checksum at the moment when it was read."""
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
            self._seen[path] = None  # Reading it for the checksum comes back here.
            self._seen[path] = keys.of_file(path)


_active: list[Watch] = []


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _active:
        _active[-1].opened(arguments[0], writes=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
    elif event == "ctypes.dlopen" and _active:
        _active[-1].opened(arguments[0])
    elif event == "subprocess.Popen" and _active and arguments[0] and arguments[0] != sys.executable:
        _active[-1].opened(shutil.which(arguments[0]))


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)  # Python cannot take one away again.


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    _listen()
    _active.append(Watch())
    try:
        yield _active[-1]
    finally:
        _active.pop()
