"""Find the C++ delegates that other plugins supply, for the runners and the bundles."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import etx

_UNIT_SUFFIXES = (".cpp", ".cc")


@dataclass(frozen=True)
class Supplied:
    """A supplied delegate has paths that were checked to exist. ``files`` are all those in its ``source_folder``."""

    backend: str
    library: Path | None
    source_folder: Path | None
    files: Sequence[Path]

    @property
    def units(self) -> list[Path]:
        """The units are the files that the compiler is given."""
        return [path for path in self.files if path.suffix in _UNIT_SUFFIXES]


def find(backend: str) -> Supplied | None:
    """Return the delegate that an installed plugin supplies for ``backend``, or None if there is none."""
    if not (delegate := etx.find_delegate(backend)) or not (delegate.library or delegate.source_folder):
        return None
    library, folder = (Path(path) if path else None for path in (delegate.library, delegate.source_folder))
    found = Supplied(backend, library, folder, etx.files_in(folder) if folder and folder.is_dir() else [])
    if library and not library.is_file():
        raise fault(backend, f"its library {library} does not exist")
    if folder and not found.units:
        raise fault(backend, f"{folder} has no {' or '.join(_UNIT_SUFFIXES)} file")
    # These names go into CMake's lists, in which a semicolon or a bracket cannot be quoted.
    names = [path.relative_to(folder).as_posix() for path in found.units] if folder else [library and library.name]
    if odd := [name for name in names if not re.fullmatch(r"[\w .+/-]+", str(name))]:
        raise fault(backend, f"the name {odd[0]!r} has a character that a build cannot take")
    return found


def fault(backend: str, reason: str) -> etx.RunError:
    """Return the error for a delegate that its plugin has described wrongly."""
    return etx.RunError(
        f"The delegate {backend} cannot be used: {reason}.",
        "Install its plugin again, or report this to its makers.",
        code="plugin-failed",
    )
