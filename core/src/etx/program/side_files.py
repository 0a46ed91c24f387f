"""The files in ``OUT.pte.files/``, such as a tokenizer. The manifest has each one's checksum."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from etx.errors import UsageError

# One name on every file system: no folder, and nothing hidden.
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


def listed_in(manifest: Path) -> list[str]:
    """Of an export that is about to be replaced, whose manifest may be anything."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return [name for name in json.loads(manifest.read_bytes())["files"] if re.fullmatch(NAME, name)]
    return []
