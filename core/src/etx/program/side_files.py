"""Read and check the side files in ``OUT.pte.files/``, such as a tokenizer. The manifest has their checksums."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from etx import limits
from etx.errors import UsageError

# A side file's name must work on every file system. It has no folder, and is not hidden.
NAME = r"^[A-Za-z0-9_]([A-Za-z0-9_.-]{0,99}[A-Za-z0-9_])?$"
_REMEDY = "Copy the program again with its manifest and that folder, or export again."


def folder_for(program: Path) -> Path:
    return program.with_name(f"{program.name}.files")


def check_names(names: Iterable[Any]) -> None:
    seen = set()
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(NAME, name) or name.lower() in seen:
            raise UsageError(
                f"{name!r} cannot be the name of a side file.",
                "Use letters, digits, '.', '_' and '-', with no folder, and names that differ in more than case.",
                code="bad-model",
            )
        seen.add(name.lower())


def checksums(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def checked(name: str, content: bytes | None, manifest: Mapping[str, Any], where: str) -> bytes:
    """Return a side file's content. Raise ``UsageError`` if it is missing or does not match its checksum."""
    if content is None:
        raise UsageError(f"The side file {where} is missing.", _REMEDY, code="bad-side-file")
    if hashlib.sha256(content).hexdigest() != manifest["files"][name]:
        raise UsageError(
            f"The side file {where} does not match the checksum in the manifest: it is altered, or another export's.",
            _REMEDY,
            code="bad-side-file",
        )
    return content


def read(program: Path, manifest: Mapping[str, Any], name: str) -> bytes:
    path = folder_for(program) / name
    try:
        return checked(name, path.read_bytes() if path.is_file() else None, manifest, str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", _REMEDY, code="bad-side-file") from error


def read_all(program: Path, manifest: Mapping[str, Any]) -> dict[str, bytes]:
    return {name: read(program, manifest, name) for name in manifest.get("files") or ()}


def read_intact(program: Path, manifest: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the side files that exist and match their checksums."""
    found = {}
    for name in manifest.get("files") or ():
        with contextlib.suppress(UsageError):
            found[name] = read(program, manifest, name)
    return found


def unchecked_manifest(program: Path) -> dict[str, Any] | None:
    """Return the manifest of an export that may be replaced, whichever release wrote it and without validation.

    Return None if that file is absent, or is something other than a manifest.
    """
    path = program.with_name(f"{program.name}.json")
    with contextlib.suppress(OSError, ValueError, RecursionError, UsageError):
        limits.MANIFEST_BYTES.check(str(path), path.stat().st_size)
        fields = json.loads(path.read_bytes()) if path.is_file() else None
        if isinstance(fields, dict) and {"format", "recipe", "sha256"} <= fields.keys():
            return fields
    return None


def listed_for(program: Path) -> dict[str, Any]:
    """Return the checksums of the side files that the manifest beside ``program`` lists."""
    listed = (unchecked_manifest(program) or {}).get("files")
    return {name: listed[name] for name in listed if re.fullmatch(NAME, name)} if isinstance(listed, dict) else {}


def program_of(path: Path) -> Path | None:
    """Return the program that has ``path`` as a side file, or None."""
    for folder in (path.parent, Path(os.path.realpath(path.parent))):
        if folder.suffix == ".files" and path.name in listed_for(program := folder.with_suffix("")):
            return program
    return None
