"""Put the delegates that plugins supply into a bundle."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etx_plugin_deploy import delegates, libraries
from etx_plugin_deploy.bundle import names


@dataclass(frozen=True)
class Bundled:
    """A bundled delegate has its sources in the bundle's ``folder``, or its library if the plugin gives no sources.

    ``files`` has each file to copy by its path in the bundle, and ``units`` has the paths of those to compile.
    """

    backend: str
    identifier: str
    folder: str
    files: Mapping[str, Path]
    units: Sequence[str]


def needed_by(manifest: Mapping[str, Any], linked: Collection[str] = ()) -> list[Bundled]:
    """Return the program's delegates that installed plugins supply, except XNNPACK and those that are ``linked``."""
    absent = set(manifest["backends"]) - libraries.BACKENDS - set(linked)
    found = [item for item in map(delegates.find, sorted(absent)) if item]
    return list(map(_bundled, found, names.identifiers((item.backend for item in found), "backend")))


def _bundled(delegate: delegates.Supplied, identifier: str) -> Bundled:
    folder = f"delegates/{identifier}"
    if root := delegate.source_folder:
        files = {f"{folder}/{path.relative_to(root).as_posix()}": path for path in delegate.files}
    else:
        files = {f"{folder}/{path.name}": path for path in [delegate.library] if path}
    units = [name for name, path in files.items() if path in delegate.units]
    return Bundled(delegate.backend, identifier, folder, files, units)
