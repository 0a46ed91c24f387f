"""Read samples that are sequences of calls to one or more methods."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from etx._compat import torch_compat
from etx.data import samples
from etx.data.samples import Sample
from etx.data.sequences import BoundCall, CallSequence, Outputs
from etx.errors import UsageError, boundary, suggest
from etx.job.group import MethodGroup
from etx.job.method import Method
from etx.program.signature import Signature
from etx.spec.context import Context
from etx.spec.extensions import SampleSource
from etx.spec.metrics import Caller, Kind, Labelled
from etx.spec.records import Call, Model
from etx_builtins.generation.eager_methods import EagerMethods

# Under an emulator, only this many sequences are verified unless the user sets a limit. Each has dozens of calls.
EMULATED_SEQUENCES = 2


@dataclass(frozen=True)
class LabelledSequence(CallSequence):
    """A sequence with the ``labels`` and the ``generate`` function of its ``etx.Labelled``."""

    targets: Any = None
    generate: Callable[[Caller], str] | None = None


class SequenceSource(SampleSource):
    """The sample source of a model whose samples are lists of ``etx.Call``."""

    def __init__(self, borrows_weights: bool) -> None:
        self.borrows_weights = borrows_weights

    def read(
        self, role: str, given: Any, method: Method, context: Context, scored_as: Kind | None, for_passes: bool
    ) -> Iterator[LabelledSequence]:
        return _stream(role, given, method.group.signatures, method.group.model, context, for_passes, scored_as)

    def calls(self, method: Method, sample: CallSequence) -> list[Sample]:
        """Return the sequence's calls of ``method``. The float model computes what they take from other calls."""
        return _calls_in(sample, method.name, method.group)


def has_sequences(method: Method) -> bool:
    return isinstance(method.group.source, SequenceSource)


def probes_of(group: MethodGroup, context: Context) -> Iterator[LabelledSequence]:
    """Read the model's own probes. Those of a generating model fill its whole context."""
    if group.model.probes is None:
        return iter(())
    given = group.model.probes(samples.described(next(iter(group.signatures.values()))))
    return _stream("probe", given, group.signatures, group.model, context)


def is_sequence(sample: Any) -> bool:
    sample = sample.inputs if isinstance(sample, Labelled) else sample
    return isinstance(sample, list | tuple) and any(isinstance(item, Call) for item in sample)


def _stream(
    role: str,
    source: Any,
    signatures: Mapping[str, Signature],
    model: Model,
    context: Context,
    condensed: bool = False,
    scored_as: Kind | None = None,
) -> Iterator[LabelledSequence]:
    """Yield the sequences of ``source`` one at a time, and raise an error if there is none."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if (source := samples.from_plugin(path, model, next(iter(signatures.values())), context, scored_as)) is None:
            raise UsageError(
                f"The samples of this model are sequences of calls, and nothing can read those from {path}.",
                "Give text or audio to a hub model. For a model of your own, give lists of etx.Call from Python.",
                code="bad-samples",
            )
    number = -1
    for number, item in enumerate(_read_guarded(role, source)):
        label, sample = f"{role} sequence {number}", item if isinstance(item, Labelled) else Labelled(item)
        if scored_as == "text" and sample.generate:  # The ``generate`` function makes its own calls.
            calls: Sequence[BoundCall] = ()
        else:
            calls = _bind_calls(label, model.condensed(sample.inputs) if condensed else sample.inputs, signatures).calls
        yield LabelledSequence(label, calls, sample.labels, sample.generate)
    if number < 0:
        raise UsageError(f"The {role} data is empty.", "Give at least one sample.", code="bad-samples")


def _read_guarded(role: str, source: Iterable[Any]) -> Iterator[Any]:
    with boundary(
        f"The {role} samples could not be read", "Correct the code that yields them.", UsageError, code="bad-samples"
    ):
        yield from source


def _bind_calls(label: str, calls: Any, signatures: Mapping[str, Signature]) -> CallSequence:
    """Check a list of ``etx.Call``, and bind each call's arguments to the inputs of its method."""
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
    """Return the call's flat inputs. An input that is the output of an earlier call is given as that call's number."""
    signature, stand_ins = signatures[call.method], dict[torch.Tensor, int]()

    def stand_in(source: Call) -> torch.Tensor:
        if source not in earlier or len(signatures[source.method].outputs) != 1:
            raise UsageError("An input is a call that is not an earlier one with one output.", "Give a tensor.")
        stand_ins[tensor := torch.empty(0)] = earlier[source]
        return tensor

    tensors = signature.bind(*torch_compat.map_instances(Call, stand_in, samples.split_call(call.inputs)))
    return [
        stand_ins[tensor] if tensor in stand_ins else samples.fitted(tensor, spec)
        for tensor, spec in zip(tensors, signature.inputs, strict=True)
    ]


def _calls_in(sequence: CallSequence, method: str, group: MethodGroup) -> list[Sample]:
    read = {sequence.calls[item].method for call in sequence.calls for item in call.inputs if isinstance(item, int)}
    floats, found = EagerMethods(group, group.references), list[Sample]()

    def run(call: BoundCall, inputs: list[torch.Tensor]) -> Outputs:
        if call.method == method:
            found.append(Sample(call.label, inputs, state=floats.state_for(method)))
        return floats.checked(call, inputs) if call.method in read or group.shared else ()

    for _ in sequence.play(run):
        pass
    return found
