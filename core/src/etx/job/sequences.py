"""Which sequences of calls an export calibrates, searches and verifies on."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from etx.data import samples, sequences
from etx.data.samples import Sample
from etx.data.sequences import BoundCall, CallSequence, Outputs
from etx.errors import UsageError
from etx.job.group import Ensemble, Group
from etx.job.request import Request
from etx.spec.context import Context
from etx.spec.metrics import Kind

# Raw data, such as a folder of photographs, is often far larger than an export needs.
DEFAULT_MAX_SAMPLES = 200
# With no evaluation samples, this many calibration samples are verified on.
VERIFIED_SAMPLES = 32
HOLD_OUT_EVERY = 5
# Under an emulator, unless the user sets a limit. A sequence has dozens of calls.
EMULATED_SAMPLES, EMULATED_SEQUENCES = 8, 2


def limited(role: str, found: Iterator[Any], most: int | None, is_raw: bool, context: Context) -> Iterator[Any]:
    limit = most or (DEFAULT_MAX_SAMPLES if is_raw else None)
    yield from itertools.islice(found, limit)
    if limit and next(found, None) is not None:
        context.note(f"Only {limit} of the {role} samples were used. --max-samples raises the limit.")


def for_emulator(found: Iterable[Any], most: int, context: Context) -> Iterator[Any]:
    found = iter(found)
    yield from itertools.islice(found, most)
    if next(found, None) is not None:
        context.note(f"Emulation is slow, so only {most} samples were verified on. --max-samples takes more.")


class Sequences:
    def __init__(self, request: Request, context: Context, group: Group, kind: Kind | None = None) -> None:
        self._request, self._context, self._group, self._model = request, context, group, group.model
        self._kind: Kind | None = kind or ("vectors" if request.metrics else None)

    def scored_as(self, kind: Kind) -> Sequences:
        """The same samples, as a metric of that kind needs them."""
        return Sequences(self._request, self._context, self._group, kind)

    def stream(self, role: str, condensed: bool = False) -> Iterator[CallSequence]:
        """The ``calibration`` or ``evaluation`` sequences up to the limit, or the ``built-in`` or ``probe`` ones."""
        model, signatures = self._model, self._group.signatures
        if role in ("calibration", "evaluation"):
            source = getattr(model, role)
            found = sequences.stream(role, source, signatures, model, self._context, condensed, self._kind)
            return limited(role, found, self._request.max_samples, isinstance(source, str | os.PathLike), self._context)
        makers = {"built-in": model.builtin_samples, "built-in calibration": model.builtin_calibration}
        if (make := makers.get(role, model.probes)) is None:
            return iter(())
        inputs = samples.described(next(iter(signatures.values())))
        return sequences.stream(role, make(inputs), signatures, model, self._context, condensed)

    def for_calibration(self, condensed: bool = False) -> tuple[str, Iterable[CallSequence]]:
        """Their name in the manifest, and the sequences."""
        if self._model.calibration is None:
            return "built-in", self.stream("built-in", condensed)
        found = enumerate(self.stream("calibration", condensed), 1)
        return "samples", (sequence for number, sequence in found if number % HOLD_OUT_EVERY or not self._holds_out)

    def for_passes(self) -> Iterator[CallSequence]:
        if self._model.calibration is not None or self._model.builtin_calibration is None:
            yield from self.for_calibration(condensed=True)[1]
        yield from self.stream("built-in calibration", condensed=True)

    def for_verification(self) -> tuple[str, Iterable[CallSequence]]:
        return ("held-out", self._halves()[1]) if self._request.hold_out else self._best()

    def for_search(self) -> list[CallSequence]:
        return list(
            itertools.islice(self._halves()[0] if self._request.hold_out else self._best()[1], VERIFIED_SAMPLES)
        )

    @property
    def _holds_out(self) -> bool:
        return self._model.builtin_samples is not None and self._model.evaluation is None and self._request.verify

    def _halves(self) -> tuple[list[CallSequence], list[CallSequence]]:
        if len(found := list(self._best()[1])) < 2:
            raise UsageError(
                "There is only one sample, so none can be held out to prove the result on.",
                "Give real samples with --eval or --calibrate.",
                code="bad-samples",
            )
        return found[::2], found[1::2]

    def _best(self) -> tuple[str, Iterable[CallSequence]]:
        if self._model.evaluation is not None:
            return "evaluation", self.stream("evaluation")
        if self._model.calibration is not None:
            every = itertools.islice(self.stream("calibration"), HOLD_OUT_EVERY - 1, None, HOLD_OUT_EVERY)
            if self._holds_out and (held := list(itertools.islice(every, VERIFIED_SAMPLES))):
                return "held-out", held
            return "calibration", itertools.islice(self.stream("calibration"), VERIFIED_SAMPLES)
        self._context.note("No samples were given, so a few built-in ones were used. Give your own with --eval.")
        return "built-in", self.stream("built-in")


def calls_of(method: str, group: Group, found: Iterable[CallSequence]) -> Iterator[Sample]:
    """One method's calls, as samples of its own. The float model gives what they take from other methods."""
    for sequence in found:
        yield from _calls_in(sequence, method, group)


def _calls_in(sequence: CallSequence, method: str, group: Group) -> list[Sample]:
    read = {sequence.calls[item].method for call in sequence.calls for item in call.inputs if isinstance(item, int)}
    floats, found = Ensemble(group, group.references), list[Sample]()

    def run(call: BoundCall, inputs: list[torch.Tensor]) -> Outputs:
        if call.method == method:
            found.append(Sample(call.label, inputs, state=floats.state_for(method)))
        return floats.checked(call, inputs) if call.method in read or group.shared else ()

    for _ in sequence.play(run):
        pass
    return found
