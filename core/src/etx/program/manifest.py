"""The manifest that stands beside a program: its schema, and reading it."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

import pydantic

from etx.errors import UsageError

FORMAT = 1


class _Section(pydantic.BaseModel):
    # Later releases and plugins add keys without a new format number.
    model_config = pydantic.ConfigDict(extra="allow", allow_inf_nan=False, strict=True, defer_build=True)


class _Axis(_Section):
    name: str
    min: int
    max: int
    step: int = 1


class _Tensor(_Section):
    name: str
    dtype: str
    shape: list[int | _Axis | None]


class _Parameter(_Section):
    name: str
    position: int | None
    structure: dict[str, Any]


class _Method(_Section):
    inputs: list[_Tensor]
    outputs: list[_Tensor]
    parameters: list[_Parameter]
    returns: dict[str, Any]


class _Fallback(_Section):
    op: str
    count: int
    modules: list[str]
    reason: str


class _Delegation(_Section):
    partitions: int
    delegated_ops: int
    fallback: list[_Fallback]


class _Quantization(_Section):
    weight_share: float
    calibration: str | None = None
    calibration_samples: int = 0


class _Verification(_Section):
    status: Literal["passed", "unverified"]
    runner: str | None = None
    samples: int = 0
    data: str | None = None
    sqnr_db: float | None = None
    max_abs_error: float | None = None
    top1_agreement: float | None = None
    note: str = ""


class _Manifest(_Section):
    format: int
    recipe: str
    options: dict[str, Any]
    passes: list[str]
    bytes: int
    sha256: str
    versions: dict[str, str]
    methods: dict[str, _Method]
    operators: list[str]
    backends: list[str]
    delegation: _Delegation
    quantization: _Quantization
    verification: _Verification
    warnings: list[str]
    notes: list[str]
    # The first release wrote none of these.
    warning_codes: list[str] | None = None
    pass_results: dict[str, str] | None = None
    pass_notes: dict[str, list[str]] | None = None


def validate(fields: Any) -> dict[str, Any]:
    """A complete manifest of plain JSON values. Raises ValueError or TypeError if there can be none."""
    manifest = _Manifest.model_validate(json.loads(to_text(fields)))
    return manifest.model_dump(exclude=_Manifest.model_fields.keys() - manifest.model_fields_set)


def to_text(manifest: Any) -> str:
    return json.dumps(manifest, indent=2, allow_nan=False) + "\n"


def path_for(program: Path) -> Path:
    return program.with_name(f"{program.name}.json")


def missing(program: Path) -> str:
    return f"{path_for(program)} is missing, so the program is not checked for damage and has no input names."


def read_artifact(path: Path) -> tuple[bytes, dict[str, Any] | None]:
    """A program's bytes, and its manifest if it has one. The two have been checked against each other."""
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


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path.", code="missing-file") from error


def _parse(path: Path) -> dict[str, Any]:
    remedy = "Restore it or export again. Without a manifest the program runs unchecked."
    try:
        fields = json.loads(_read(path))
        if isinstance(fields, dict) and fields.get("format", FORMAT) != FORMAT:
            raise UsageError(
                f"{path} has manifest format {fields['format']!r}, and this etx reads format {FORMAT}.",
                "Upgrade etx.",
                code="newer-manifest",
            )
        return validate(fields)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "top level"
        raise UsageError(
            f"{path} is not a valid manifest ({where}: {problem['msg']}).", remedy, code="bad-manifest"
        ) from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON ({error}).", remedy, code="bad-manifest") from None
