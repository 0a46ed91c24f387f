"""Refuse a path that cannot be written, or where writing would destroy something."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from etx.errors import UsageError
from etx.program import side_files

Place = str | os.PathLike[str]


def file_in(given: Place, default_name: str) -> Path:
    """Return ``given`` as a path. If it ends with a slash, return the file ``default_name`` inside it."""
    return Path(given, default_name) if os.fspath(given).endswith(("/", os.sep)) else Path(given)


def check_file(path: Path, kind: str, recognizes: Callable[[Path], bool], inputs: Iterable[Place | None] = ()) -> None:
    """Raise ``UsageError`` unless ``path`` is writable and is absent, empty, or a file that ``recognizes`` accepts."""
    # /dev/stdout is a link, and may lead to a file.
    is_device = (real := Path(os.path.realpath(path.parent))) == Path("/dev") or real.is_relative_to("/proc")
    if is_device or (os.path.exists(path) and not os.path.isfile(path)):
        remedy = "Give the name of a file, or end a folder's name with a slash."
        raise _refusal(f"Cannot write {path}: it is a folder or a device.", remedy)
    check_parent(path)
    if any(source and _is_same(source, path) for source in inputs):
        raise _refusal(f"{path} is an input of this command.", "Write to another file.")
    if program := side_files.program_of(path):
        raise _refusal(f"{path} is a side file of {program}.", "Write to another file.")
    try:
        is_replaceable = not path.stat().st_size or recognizes(path)
    except FileNotFoundError:
        return
    except OSError as error:
        raise _refusal(f"Cannot write {path}: {error.strerror}.", "Choose another place.") from error
    if not is_replaceable:
        raise _refusal(
            f"{path} exists and is not {kind}, so it is not replaced.", "Choose another name, or remove that file."
        )


def check_folder(folder: str | os.PathLike[str]) -> None:
    """Raise ``UsageError`` unless the folder is writable or can be created. Call this before slow work."""
    _check_writable(Path(folder), Path(folder))


def check_parent(path: Path) -> None:
    _check_writable(path.parent, path)


def _check_writable(folder: Path, subject: Path) -> None:
    nearest = next(place for place in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise _refusal(f"Cannot write {subject}: {nearest} is not a writable folder.", "Choose another place.")


def _is_same(first: Place, second: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return os.path.abspath(first) == os.path.abspath(second) or second.samefile(first)
    return False


def _refusal(cause: str, remedy: str) -> UsageError:
    return UsageError(cause, remedy, code="cannot-write")
