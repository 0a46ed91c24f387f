"""Write a bundle's folder, so that nothing of the user's is lost."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import etx

# By the path in the bundle: the content, or a file to copy.
Files = Mapping[str, bytes | str | Path]

# For each bundle in the folder, the checksum of each file as etx made it.
_RECORD = "etx-bundle.json"
# Starting points for the user's own project. Every other file must match the program.
_MEANT_TO_BE_EDITED = {
    "app.cpp",
    "CMakeLists.txt",
    "aarch64.cmake",
    "build.gradle.kts",
    "settings.gradle.kts",
    "gradle.properties",
    "src/main/AndroidManifest.xml",
}
_MOST_NAMED = 5


def check(destination: Path, force: bool) -> None:
    """Refuse a folder that cannot be written, before any slow step."""
    etx.check_folder(destination)
    # A save that is running, or was killed, has hidden files and links that lead nowhere yet.
    if not force and any(path.exists() and not path.name.startswith(".etx-") for path in destination.glob("*")):
        raise etx.UsageError(
            f"{destination} exists, and is not empty.",
            "Choose another folder, or add --force to update the bundle there and keep your own work.",
            code="cannot-write",
        )


def write(destination: Path, files: Files, force: bool, bundle: str) -> None:
    """Write all the files or none. ``bundle`` tells this bundle from others that share the folder."""
    update = _Update(destination, files, bundle)

    def changes() -> dict[str, bytes | str | Path | None]:
        check(destination, force)
        return update.plan()

    etx.save_folder(destination, changes)
    if update.offered:
        _warn(f"Yours are kept, with the new version beside each as NAME.new: {_some(update.offered)}.")
    if update.displaced:
        _warn(
            f"These had to change with the program, and what they held is in {destination / update.backup}: "
            f"{_some(update.displaced)}."
        )


class _Update:
    """An update decides what becomes of each file. A file that is in no record counts as edited by the user."""

    def __init__(self, folder: Path, files: Files, bundle: str) -> None:
        self._folder, self._files, self._bundle = folder, files, bundle
        self.offered: list[str] = []
        self.displaced: list[str] = []
        self.backup = ""

    def plan(self) -> dict[str, bytes | str | Path | None]:
        records = self._records()
        names = (f"replaced-{number}" for number in itertools.count(1))
        self.backup = next(name for name in names if not os.path.lexists(self._folder / name))
        earlier, made = records.get(self._bundle, {}), dict[str, str]()
        changes: dict[str, bytes | str | Path | None] = {}
        waiting = list(self._files.items())
        for name, content in waiting:
            made[name], found = _checksum(content), self._found(name)
            if found == made[name]:
                continue
            if found is None or any(record.get(name) == found for record in records.values()):
                changes[name] = content
            elif earlier.get(name) == made[name] and not _is_of_program(name):
                # The user's edits are to the very text that would be written.
                waiting += [(f"{name}.new", content)] if self._found(f"{name}.new") == made[name] else []
            elif name in _MEANT_TO_BE_EDITED or (name == "README.md" and name in earlier):
                waiting.append((f"{name}.new", content))
                self.offered.append(name)
            else:
                changes |= {name: content, f"{self.backup}/{name}": self._folder / name}
                self.displaced.append(name)
        records[self._bundle] = made
        for name, checksum in earlier.items():
            if not any(name in record for record in records.values()) and self._found(name) == checksum:
                changes[name] = None
        return changes | {_RECORD: json.dumps({"bundles": records}, indent=1, sort_keys=True) + "\n"}

    def _found(self, name: str) -> str | None:
        return _checksum(path) if (path := self._folder / name).is_file() else None

    def _records(self) -> dict[str, dict[str, str]]:
        if not (path := self._folder / _RECORD).exists():
            return {}
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return {
                bundle: {name: checksum for name, checksum in record.items() if _is_inside(name)}
                for bundle, record in json.loads(path.read_bytes())["bundles"].items()
            }
        raise etx.UsageError(f"{path} is not a record of bundles.", "Restore it, or remove it.", code="cannot-write")


def _is_inside(name: str) -> bool:
    return not PurePosixPath(name).anchor and ".." not in PurePosixPath(name).parts


def _is_of_program(name: str) -> bool:
    """Return whether a file is the program, its manifest or a side file. These are of no use unless they match."""
    return name.endswith((".pte", ".pte.json")) or ".pte.files/" in name


def _checksum(content: bytes | str | Path) -> str:
    if isinstance(content, Path):
        content = content.read_bytes()
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)


def _warn(message: str) -> None:
    warnings.warn(etx.EtxWarning(message, code="deploy/edited-files"), stacklevel=2)
