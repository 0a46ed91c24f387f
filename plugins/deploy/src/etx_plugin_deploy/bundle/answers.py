"""Find the calls of a self-test, also for a program that cannot run on this machine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import etx

# A program that is this close to the model can stand for it.
_FAITHFUL_DB = 60.0


def from_other_program(
    result: etx.ExportResult, other: Path, inputs: Path | None, runner: etx.Runner | None
) -> list[etx.Call]:
    """Return the calls of the program ``other``, which must be a verified float32 export of the same model."""
    ours, theirs = result.manifest, etx.ExportResult.read(other).manifest
    verification = theirs["verification"]
    if verification["status"] != "passed":
        reason = "it is unverified"
    elif theirs["quantization"]["weight_share"] or (verification.get("sqnr_db") or _FAITHFUL_DB) < _FAITHFUL_DB:
        reason = "it is less precise than float32"
    elif not ours.get("model_weights") or ours["model_weights"] != theirs.get("model_weights"):
        reason = "the manifests do not show the same weights"
    elif _interface(ours) != _interface(theirs):
        reason = "its methods take or return other tensors"
    else:
        return etx.known_answers(other, inputs, runner)
    raise etx.UsageError(
        f"{other} cannot give the self-test's answers: {reason}.",
        "Export the same model with the same inputs and a float32 recipe, such as xnnpack/fp32.",
        code="deploy/cannot-bundle",
    )


def _interface(manifest: Mapping[str, Any]) -> dict[str, Any]:
    return {name: (method["inputs"], method["outputs"]) for name, method in manifest["methods"].items()}


def without_outputs(path: Path, inputs: Path | None) -> list[etx.Call]:
    """Return the calls that a self-test would make, with no outputs. The program is not run."""
    return etx.known_answers(path, inputs, etx.Runner("none", _load_nothing))


def _load_nothing(program: bytes, method: str) -> Callable[[list[Any]], list[Any]]:
    return lambda inputs: []
