"""Validate and read the manifest that is saved beside a program."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pydantic

from etx import limits
from etx.errors import UsageError
from etx.program import side_files
from etx.program.saving import turns

# A program, its manifest and its side files.
Whole = tuple[bytes, dict[str, Any] | None, dict[str, bytes]]

FORMAT = 1
_REMEDY = "Restore it or export again. Without a manifest the program runs unchecked."


def validate(fields: Any) -> dict[str, Any]:
    """Return ``fields`` as a complete manifest of plain JSON values, or raise ValueError or TypeError."""
    from etx.program.schema import Manifest  # Defining its classes would slow every listing.

    manifest = Manifest.model_validate(json.loads(to_text(fields)))
    absent: dict[str, Any] = dict.fromkeys(Manifest.model_fields.keys() - manifest.model_fields_set, True)
    return manifest.model_dump(exclude=absent | {"delegation": {"backends"} - manifest.delegation.model_fields_set})


def to_text(manifest: Any) -> str:
    return json.dumps(manifest, indent=2, allow_nan=False) + "\n"


def path_for(program: Path) -> Path:
    return program.with_name(f"{program.name}.json")


def missing(program: Path) -> str:
    """Return the warning for a program that has no manifest."""
    return f"{path_for(program)} is missing, so the program is not checked for damage and has no input names."


def read_artifact(path: Path) -> tuple[bytes, dict[str, Any] | None]:
    """Return a program's bytes and its manifest, which is None if absent. The two are checked against each other."""
    return _read_whole(path, None)[:2]


def read_with_files(path: Path, *, may_be_damaged: bool = False) -> Whole:
    """Return what ``read_artifact`` does, and the side files. With ``may_be_damaged``, damaged ones are left out."""
    return _read_whole(path, side_files.read_intact if may_be_damaged else side_files.read_all)


def _read_whole(path: Path, read_files: Callable[[Path, dict[str, Any]], dict[str, bytes]] | None) -> Whole:
    def read() -> Whole:
        program, manifest = _read_pair(path)
        return program, manifest, read_files(path, manifest) if manifest and read_files else {}

    def is_whole(found: Whole) -> bool:
        _, manifest, files = found
        if manifest is None:
            return not (turns.is_taken(path) or path_for(path).exists())
        return not read_files or len(files) == len(manifest.get("files") or ())

    return turns.read_whole(path, read, is_whole)


def _read_pair(path: Path) -> tuple[bytes, dict[str, Any] | None]:
    program = _read(path)
    manifest = _parse(path_for(path)) if path_for(path).exists() else None
    if manifest and hashlib.sha256(program).hexdigest() != manifest["sha256"]:
        sizes = f" ({len(program)} bytes, not {manifest['bytes']})" if len(program) != manifest["bytes"] else ""
        raise UsageError(
            f"{path} does not match the checksum in its manifest{sizes}: it is damaged, or another export's.",
            "Copy the program and its manifest again, or export again.",
            code="bad-program",
        )
    if program[4:6] != b"ET":
        raise UsageError(
            f"{path} is not an ExecuTorch program.", "Give the .pte file that `etx export` wrote.", code="bad-program"
        )
    return program, manifest


def checked(fields: Any, subject: str) -> dict[str, Any]:
    """Validate a manifest that the user gave, and raise a ``UsageError`` that names ``subject`` if it is invalid."""
    limits.check_nesting(subject, fields, limits.MANIFEST_NESTING)
    if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] != FORMAT:
        raise UsageError(
            f"{subject} has manifest format {fields['format']}, and this etx reads format {FORMAT}.",
            "Upgrade etx.",
            code="newer-manifest",
        )
    try:
        return validate(fields)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "top level"
        raise invalid(subject, f"{where}: {problem['msg'].removeprefix('Value error, ')}") from None
    except (ValueError, TypeError) as error:
        raise invalid(subject, str(error)) from None


def invalid(subject: str, reason: str) -> UsageError:
    return UsageError(f"{subject} is not a valid manifest ({reason}).", _REMEDY, code="bad-manifest")


def _read(path: Path, limit: limits.Limit | None = None) -> bytes:
    try:
        if limit:
            limit.check(str(path), path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path.", code="missing-file") from error


def _parse(path: Path) -> dict[str, Any]:
    try:
        fields = limits.parse_json(str(path), _read(path, limits.MANIFEST_BYTES), limits.MANIFEST_NESTING)
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON ({error}).", _REMEDY, code="bad-manifest") from None
    return checked(fields, str(path))
