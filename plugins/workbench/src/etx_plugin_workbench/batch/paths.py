"""Paths as a job has them: relative to the batch's folder and with ``/``, so that a worker of any system reads them."""

from __future__ import annotations

import ntpath
import posixpath
from pathlib import PurePath, PureWindowsPath


def portable(text: str, folder: PurePath) -> str:
    """Only where the folder is on Windows is a backslash a separator."""
    return text.replace("\\", "/") if isinstance(folder, PureWindowsPath) else text


def relative(path: str | PurePath, folder: PurePath) -> str:
    """What is on another drive stays absolute."""
    whole = folder / path
    if whole.drive.casefold() != folder.drive.casefold():
        return whole.as_posix()
    system = ntpath if isinstance(folder, PureWindowsPath) else posixpath
    return portable(system.relpath(str(whole), str(folder)), folder)
