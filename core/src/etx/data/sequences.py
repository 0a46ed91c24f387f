"""Samples that are sequences of calls, across methods."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from etx import _compat
from etx.data import samples
from etx.errors import UsageError, boundary, suggest
from etx.program import structure
from etx.program.signature import Signature
from etx.spec.context import Context
from etx.spec.metrics import Caller, Kind, Labelled
from etx.spec.records import Call, Model

Outputs = Sequence[torch.Tensor]


@dataclass(frozen=True)
class BoundCall:
    """Each of the flat ``inputs`` is a tensor, or the number of the earlier call whose output it is."""

    label: str
    method: str
    inputs: Sequence[torch.Tensor | int]
    expected: Any = None

    def expected_outputs(self) -> Outputs:
        found: dict[str, torch.Tensor] = {}
        with boundary(f"The expected result of {self.label} failed", "Correct it.", UsageError, code="bad-samples"):
            structure.flatten(self.expected() if callable(self.expected) else self.expected, "", found)
        return list(found.values())


@dataclass(frozen=True)
class CallSequence:
    label: str
    calls: Sequence[BoundCall]
    # As in ``Labelled``.
    targets: Any = None
    generate: Callable[[Caller], str] | None = None

    def head(self, count: int) -> CallSequence:
        return CallSequence(self.label, self.calls[:count])

    def without_expected(self) -> CallSequence:
        return CallSequence(self.label, [replace(call, expected=None) for call in self.calls])

    def play(self, run: Callable[[BoundCall, list[torch.Tensor]], Outputs]) -> Iterator[Outputs]:
        """Each call's outputs. Only those that a later call takes are kept."""
        needed = {item for call in self.calls for item in call.inputs if isinstance(item, int)}
        kept: dict[int, torch.Tensor] = {}
        for number, call in enumerate(self.calls):
            outputs = run(call, [kept[item] if isinstance(item, int) else item for item in call.inputs])
            if number in needed:
                kept[number] = outputs[0]
            yield outputs


def is_sequence(sample: Any) -> bool:
    sample = sample.inputs if isinstance(sample, Labelled) else sample
    return isinstance(sample, list | tuple) and any(isinstance(item, Call) for item in sample)


def stream(
    role: str,
    source: Any,
    signatures: Mapping[str, Signature],
    model: Model,
    context: Context,
    condensed: bool = False,
    scored_as: Kind | None = None,
) -> Iterator[CallSequence]:
    """The sequences of ``source``, one at a time. There is at least one."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if (source := samples.from_plugin(path, model, next(iter(signatures.values())), context, scored_as)) is None:
            raise UsageError(
                f"The samples of this model are sequences of calls, and nothing can read those from {path}.",
                "Give text or audio to a hub model. For a model of your own, give lists of etx.Call from Python.",
                code="bad-samples",
            )
    number = -1
    for number, item in enumerate(_guarded(role, source)):
        label, sample = f"{role} sequence {number}", item if isinstance(item, Labelled) else Labelled(item)
        if scored_as == "text" and sample.generate:  # It makes its own calls.
            calls: Sequence[BoundCall] = ()
        else:
            calls = _bound(label, model.condensed(sample.inputs) if condensed else sample.inputs, signatures).calls
        yield CallSequence(label, calls, sample.labels, sample.generate)
    if number < 0:
        raise UsageError(f"The {role} data is empty.", "Give at least one sample.", code="bad-samples")


def _guarded(role: str, source: Iterable[Any]) -> Iterator[Any]:
    with boundary(
        f"The {role} samples could not be read", "Correct the code that yields them.", UsageError, code="bad-samples"
    ):
        yield from source


def _bound(label: str, calls: Any, signatures: Mapping[str, Signature]) -> CallSequence:
    if not is_sequence(calls) or not all(isinstance(call, Call) for call in calls):
        raise UsageError(
            f"The {label} is not a list of etx.Call.",
            "With state across methods, or with logits_method, every sample is one.",
            code="bad-samples",
        )
    bound: list[BoundCall] = []
    numbers: dict[Call, int] = {}
    for number, call in enumerate(calls):
        where = f"call {number} of {label}"
        try:
            if call.method not in signatures:
                raise UsageError(f"There is no method {call.method}.", suggest(str(call.method), signatures))
            inputs = _inputs(call, signatures, numbers)
        except UsageError as error:
            raise samples.located(where, error) from None
        bound.append(BoundCall(where, call.method, inputs, call.expected))
        numbers[call] = number
    return CallSequence(label, bound)


def _inputs(call: Call, signatures: Mapping[str, Signature], earlier: Mapping[Call, int]) -> list[torch.Tensor | int]:
    signature, stand_ins = signatures[call.method], dict[torch.Tensor, int]()

    def stand_in(source: Call) -> torch.Tensor:
        if source not in earlier or len(signatures[source.method].outputs) != 1:
            raise UsageError("An input is a call that is not an earlier one with one output.", "Give a tensor.")
        stand_ins[tensor := torch.empty(0)] = earlier[source]
        return tensor

    tensors = signature.bind(*_compat.map_instances(Call, stand_in, samples.split_call(call.inputs)))
    return [
        stand_ins[tensor] if tensor in stand_ins else samples.fitted(tensor, spec)
        for tensor, spec in zip(tensors, signature.inputs, strict=True)
    ]
