"""What a program gives for known inputs, for a self-test or to compare two programs."""

from __future__ import annotations

import base64
import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from etx.data.sequences import BoundCall, CallSequence, Outputs
from etx.errors import EtxError, EtxWarning, UnavailableError, UsageError, boundary
from etx.program import manifest as manifests
from etx.program.signature import Signature, TensorSpec, packed
from etx.registry import catalog, versions
from etx.runtime import runners
from etx.runtime.child import Child
from etx.runtime.saved import calls as sources
from etx.runtime.saved import contents
from etx.spec.records import Call, Runner

# By method: for each made-up call, each output's shape and bytes.
Recorded = dict[str, list[list[dict[str, Any]]]]

_MOST_SAMPLES = 4
_MOST_RECORDED_BYTES = 250_000


def known_answers(
    path: str | os.PathLike[str], inputs: str | os.PathLike[str] | None = None, runner: str | Runner | None = None
) -> list[Call]:
    """A few calls of a saved program, made in turn from its initial state, each with the outputs that it gave.

    Inputs and outputs are flat tuples of tensors, in the program's own types. They are the first four samples of the
    file ``inputs``, and for any other method two that are made up. Where the program cannot run, the outputs are those
    that its export recorded; if there are none, ``UnavailableError`` is raised.
    """
    buffer, manifest = manifests.read_artifact(Path(path))
    catalog.require("ExecuTorch", versions.checks())
    chosen = runners.get_runner(runner) if isinstance(runner, str) else runner
    with Child() as child:
        saved = contents.read(buffer, manifest, child)
        given = (
            sources.from_file(Path(inputs), saved.signatures, bool(manifest), _warn, _MOST_SAMPLES) if inputs else []
        )
        others = [
            call for call in sources.made_up(saved.signatures, manifest) if not given or call.method != given[0].method
        ]
        calls = [*given, *others]
        answers = list(of(saved, calls, child, chosen, are_made_up=not given))
    return [
        Call(call.method, tuple(saved.signatures[call.method].encode(call.inputs)), tuple(outputs))
        for call, outputs in zip(calls, answers, strict=True)
    ]


def of(
    saved: contents.Saved, calls: Sequence[BoundCall], child: Child, runner: Runner | None, are_made_up: bool
) -> Iterator[Outputs]:
    """The outputs in the program's own types. Made-up calls are those of ``made_up`` at its usual places."""
    try:
        chosen = runner or runners.runner_for(saved.manifest)
        return _played(child, chosen, saved.buffer, saved.signatures, saved.shares_state, calls)
    except UnavailableError:
        if runner or not are_made_up or not (recorded := (saved.manifest or {}).get("known_answers")):
            raise
    with boundary("The manifest's known_answers are damaged", "Export again.", UsageError, code="bad-manifest"):
        rows = [(signature, row) for name, signature in saved.signatures.items() for row in recorded[name]]
        pairs = zip(rows, calls, strict=True)
        return iter([[_stored(*pair) for pair in zip(s.outputs, row, strict=True)] for (s, row), _ in pairs])


def record(child: Child, runner: Runner, buffer: bytes, signatures: Mapping[str, Signature]) -> Recorded | None:
    """For the manifest of a program that only its export can run. None if it fails on them, or they are too large."""
    with contextlib.suppress(EtxError):
        calls = sources.made_up(signatures)
        answers = list(_played(child, runner, buffer, signatures, False, calls))
        if sum(output.nbytes for outputs in answers for output in outputs) <= _MOST_RECORDED_BYTES:
            recorded: Recorded = {name: [] for name in signatures}
            for call, outputs in zip(calls, answers, strict=True):
                recorded[call.method].append([_to_json(output) for output in outputs])
            return recorded
    return None


def _played(
    child: Child,
    runner: Runner,
    buffer: bytes,
    signatures: Mapping[str, Signature],
    shares_state: bool,
    calls: Sequence[BoundCall],
) -> Iterator[Outputs]:
    """It loads at once, and makes each call when that is asked for."""
    plain = {name: _without_encodings(item) for name, item in signatures.items()}
    play = child.load_all(runner, buffer, plain, shares_state)
    return ([packed(output) for output in play(CallSequence(call.label, [call]))[0]] for call in calls)


def _without_encodings(signature: Signature) -> Signature:
    """``Signature.run`` then leaves the outputs as they are."""
    return replace(signature, outputs=tuple(replace(spec, encoding=None) for spec in signature.outputs))


def _to_json(tensor: torch.Tensor) -> dict[str, Any]:
    content = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
    return {"shape": list(tensor.shape), "base64": base64.b64encode(content).decode()}


def _stored(spec: TensorSpec, item: Mapping[str, Any]) -> torch.Tensor:
    content = torch.tensor(list(base64.b64decode(item["base64"], validate=True)), dtype=torch.uint8)
    return content.view(getattr(torch, spec.to_json()["dtype"])).reshape(item["shape"])


def _warn(message: str) -> None:
    warnings.warn(EtxWarning(message, code="samples-ignored"), stacklevel=2)
