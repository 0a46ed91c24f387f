"""Compute or look up a program's outputs for known inputs, for a self-test or to compare two programs."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from etx.data.sequences import BoundCall, CallSequence, Outputs
from etx.errors import EtxError, EtxWarning, RunError, UnavailableError, UsageError, boundary
from etx.program.signature import Signature, TensorSpec, packed
from etx.registry import discovery
from etx.runtime import runners
from etx.runtime.child import Child
from etx.spec.records import Call, Runner
from etx_builtins.checking import calls as sources
from etx_builtins.checking import contents, made_up
from etx_builtins.noise import fixed

# For each method and each made-up call, the shape and bytes of each output.
Recorded = dict[str, list[list[dict[str, Any]]]]

_T = TypeVar("_T")

_MOST_SAMPLES = 4
_MOST_RECORDED_BYTES = 250_000


def known_answers(
    buffer: bytes, manifest: Mapping[str, Any] | None, inputs: Path | None, runner: Runner | None
) -> list[Call]:
    """Return calls of the program together with its outputs. This implements ``etx.known_answers``."""
    with Child(keep=True) as child:
        saved = contents.read(buffer, manifest, child)
    given = sources.from_file(inputs, saved.signatures, bool(manifest), _warn, _MOST_SAMPLES) if inputs else []

    def answered(ranges: made_up.Ranges | None, child: Child) -> list[Call]:
        others = made_up.calls(saved.signatures, manifest, ranges=ranges)
        calls = encode_calls(
            saved.signatures, [*given, *(c for c in others if not given or c.method != given[0].method)]
        )
        pairs = zip(calls, outputs_of(saved, calls, child, runner), strict=True)
        return [Call(call.method, tuple(call.inputs), tuple(outputs)) for call, outputs in pairs]

    return try_ranges(answered, ranges_to_try([saved], runner))


def ranges_to_try(programs: Sequence[contents.SavedProgram], runner: Runner | None) -> list[made_up.Ranges | None]:
    """Return the input ranges to try on these programs, in order. The programs must have the same signatures."""
    stated = [ranges for saved in programs if (ranges := (saved.manifest or {}).get("input_ranges")) is not None]
    # An index that is out of range may do anything on a device, so ranges are guessed only on the host.
    may_guess = runner is None or runner.is_host
    each = [made_up.choices(programs[0].signatures, ranges, may_guess) for ranges in stated or [None]]
    return [*(own[0] for own in each), *each[0][1:]]


def try_ranges(attempt: Callable[[made_up.Ranges | None, Child], _T], choices: Sequence[made_up.Ranges | None]) -> _T:
    """Return the result of ``attempt`` for the first ranges on which the program runs or has recorded answers."""
    for ranges in choices[:-1]:
        with contextlib.suppress(RunError, UnavailableError), Child(keep=True) as child:
            return attempt(ranges, child)
    with Child() as child:
        return attempt(choices[-1], child)


def encode_calls(signatures: Mapping[str, Signature], calls: Sequence[BoundCall]) -> list[BoundCall]:
    """Return the calls with their inputs converted to the types that the program takes."""
    return [replace(call, inputs=signatures[call.method].encode(call.inputs)) for call in calls]


def outputs_of(
    saved: contents.SavedProgram, calls: Sequence[BoundCall], child: Child, runner: Runner | None
) -> Iterator[Outputs]:
    """Run the program on calls from ``encode_calls``, and return the outputs of each without decoding them.

    A program that draws noise gets fixed noise. If no runner is given and the program cannot run here, the outputs
    that its manifest records are returned.
    """
    try:
        chosen = runner or runners.runner_for(saved.manifest)
        return _run_calls(child, chosen, fixed.in_program(saved.buffer), saved.signatures, saved.shares_state, calls)
    except (UnavailableError, RunError) as error:
        if runner or not (recorded := _recorded_for(saved, calls)):
            raise
        # The host's runtime may have a backend that starts only once the recipe's plugin has set it up.
        prefix = (saved.manifest or {})["recipe"].partition("/")[0]
        if isinstance(error, RunError) and prefix in discovery.entry_points():
            raise
    with boundary("The manifest's known answers are damaged", "Export again.", UsageError, code="bad-manifest"):
        rows = [(signature, row) for name, signature in saved.signatures.items() for row in recorded[name]]
        pairs = zip(rows, calls, strict=True)
        return iter([[_from_json(*pair) for pair in zip(s.outputs, row, strict=True)] for (s, row), _ in pairs])


def record(
    child: Child,
    runner: Runner,
    buffer: bytes,
    signatures: Mapping[str, Signature],
    ranges: made_up.Ranges | None = None,
) -> Recorded | None:
    """Run the program on made-up calls, and return its outputs for the manifest.

    They are kept for a program that can run only during its export. The result is None if the program fails, or if the
    outputs are too large. Without ``ranges``, the result is the manifest's ``known_answers``, by which the program can
    be compared with a program of any release.
    """
    with contextlib.suppress(EtxError):
        calls = _default_calls(signatures, ranges)
        answers = list(_run_calls(child, runner, buffer, signatures, False, calls))
        if sum(output.nbytes for outputs in answers for output in outputs) <= _MOST_RECORDED_BYTES:
            recorded: Recorded = {name: [] for name in signatures}
            for call, outputs in zip(calls, answers, strict=True):
                recorded[call.method].append([_to_json(output) for output in outputs])
            return recorded
    return None


def record_in_ranges(
    child: Child,
    runner: Runner,
    buffer: bytes,
    signatures: Mapping[str, Signature],
    ranges: made_up.Ranges,
    only_own: bool = False,
) -> dict[str, Recorded]:
    """Return the manifest's ``answers_by_inputs``, keyed by a checksum of the inputs.

    The outputs are recorded for the program's own ranges, and for the ranges of its input types. The second set serves
    to compare it with a program that has other ranges, and ``only_own`` leaves it out.
    """
    wanted = (made_up.choices(signatures, stated)[0] for stated in (ranges, {})[: 1 if only_own else 2])
    by_inputs = {_checksum(_default_calls(signatures, chosen)): chosen for chosen in wanted}
    found = {key: record(child, runner, buffer, signatures, chosen) for key, chosen in by_inputs.items()}
    return {key: recorded for key, recorded in found.items() if recorded}


def _default_calls(signatures: Mapping[str, Signature], ranges: made_up.Ranges | None) -> list[BoundCall]:
    return encode_calls(signatures, made_up.calls(signatures, ranges=ranges))


def _recorded_for(saved: contents.SavedProgram, calls: Sequence[BoundCall]) -> Recorded | None:
    """Return the outputs that the manifest records for exactly these calls, if it has any."""
    manifest, key = saved.manifest or {}, _checksum(calls)
    if key == _checksum(_default_calls(saved.signatures, None)):
        return manifest.get("known_answers")
    return (manifest.get("answers_by_inputs") or {}).get(key)


def _checksum(calls: Sequence[BoundCall]) -> str:
    inputs = [(call.method, [_to_json(torch.as_tensor(tensor)) for tensor in call.inputs]) for call in calls]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]


def _run_calls(
    child: Child,
    runner: Runner,
    buffer: bytes,
    signatures: Mapping[str, Signature],
    shares_state: bool,
    calls: Sequence[BoundCall],
) -> Iterator[Outputs]:
    """Load the program now, and return an iterator that makes each call when its outputs are requested."""
    plain = {name: _without_encodings(item) for name, item in signatures.items()}
    play = child.load_all(runner, buffer, plain, shares_state)
    return ([packed(output) for output in play(CallSequence(call.label, [call]))[0]] for call in calls)


def _without_encodings(signature: Signature) -> Signature:
    """Return the signature without output encodings, so that ``Signature.run`` does not decode the outputs."""
    return replace(signature, outputs=tuple(replace(spec, encoding=None) for spec in signature.outputs))


def _to_json(tensor: torch.Tensor) -> dict[str, Any]:
    content = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
    return {"shape": list(tensor.shape), "base64": base64.b64encode(content).decode()}


def _from_json(spec: TensorSpec, item: Mapping[str, Any]) -> torch.Tensor:
    content = torch.tensor(list(base64.b64decode(item["base64"], validate=True)), dtype=torch.uint8)
    return content.view(getattr(torch, spec.to_json()["dtype"])).reshape(item["shape"])


def _warn(message: str) -> None:
    warnings.warn(EtxWarning(message, code="samples-ignored"), stacklevel=2)
