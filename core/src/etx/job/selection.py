"""Which samples an export calibrates, searches and verifies on."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from etx.data import samples
from etx.data.samples import Sample
from etx.data.sequences import CallSequence
from etx.errors import UsageError
from etx.job import gaps
from etx.job.gaps import Gap
from etx.job.method import Calibration, Method
from etx.job.request import Request
from etx.job.sequences import (
    EMULATED_SAMPLES,
    HOLD_OUT_EVERY,
    VERIFIED_SAMPLES,
    Sequences,
    calls_of,
    for_emulator,
    limited,
)
from etx.registry.metrics import scored_as
from etx.spec.context import Context
from etx.spec.records import Model

# A search is better run on evaluation samples, because those that set the ranges are never clipped by them.
_FEWEST_TO_HALVE = 16


class Selection:
    def __init__(self, request: Request, context: Context) -> None:
        self._most, self._verifies, self._hides_from_search = request.max_samples, request.verify, request.hold_out
        self._request, self._context = request, context

    def sequences(self, method: Method) -> Sequences:
        """Those of the whole program."""
        return Sequences(self._request, self._context, method.group)

    def stream(self, role: str, method: Method) -> Iterator[Sample]:
        """The model's ``calibration`` or ``evaluation`` samples, up to the limit."""
        source: Any = getattr(method.model, role)
        is_raw = isinstance(source, str | os.PathLike) and _reads_raw_data(method.model)
        kind = scored_as(self._request.metrics)
        if kind and role == "calibration" and method.model.evaluation is not None:
            kind = "vectors"  # These need no labels.
        found = samples.stream(role, source, method.signature, method.model, self._context, kind)
        return limited(role, found, self._most, is_raw, self._context)

    def builtin(self, method: Method) -> Iterator[Sample]:
        assert method.model.builtin_samples is not None
        source = method.model.builtin_samples(samples.described(method.signature))
        return samples.stream("built-in", source, method.signature, method.model, self._context)

    def builtin_calibration(self, method: Method) -> Iterator[Sample]:
        assert method.model.builtin_calibration is not None
        source = method.model.builtin_calibration(samples.described(method.signature))
        return samples.stream("built-in", source, method.signature, method.model, self._context)

    def for_calibration(self, method: Method, held_out: list[Sample]) -> tuple[str, Iterable[Sample]]:
        """Their name in the manifest, and the samples. Those that are held out go to ``held_out`` as they are read."""
        model = method.group.model if method.group.has_sequences else method.model
        if self._request.calibrates_on_example(method.name):
            return "example", [Sample("the example", method.example)]
        if model.calibration is None and model.builtin_samples is None:
            raise self._no_calibration_data(method, "there are none")
        if model.calibration is None:
            self._context.note("Ranges were measured on a few built-in samples. Give your own with --calibrate.")
        if method.group.has_sequences:
            name, calls = self._calls(method, *self.sequences(method).for_calibration())
            if name == "example":
                raise self._no_calibration_data(method, "no sample calls it")
            return name, calls
        if model.calibration is not None:
            data = self.stream("calibration", method)
            holds_out = _reads_raw_data(model) and model.evaluation is None and self._verifies
            return "samples", _holding_out(data, held_out) if holds_out else data
        return "built-in", self.builtin(method)

    def _no_calibration_data(self, method: Method, reason: str) -> UsageError:
        what = "the model" if method.name == "forward" else method.name
        return UsageError(
            f"{self._context.recipe} measures the ranges of values in {what} on samples, and {reason}.",
            "Give real inputs with --calibrate or calibration=. If the example's values are as large as real ones get, "
            'use --calibrate example, or calibration="example".',
            code="no-calibration-data",
        )

    def gaps(self, method: Method) -> list[Gap]:
        """What the calibration samples leave out."""
        return gaps.find(method, self.for_calibration(method, [])[1])

    def for_passes(self, method: Method) -> Iterator[Sample]:
        """The user's calibration samples that are not held out, and then the model's own. The example, if asked for."""
        model = method.model
        if self._request.calibrates_on_example(method.name):
            yield Sample("the example", method.example)
            return
        if method.group.has_sequences:
            yield from calls_of(method.name, method.group, self.sequences(method).for_passes())
            return
        if model.calibration is not None:
            is_split = self._hides_from_search and model.evaluation is None
            yield from (
                _holding_out(self.stream("calibration", method), [])
                if is_split
                else self.for_calibration(method, [])[1]
            )
        if model.builtin_calibration is not None:
            yield from self.builtin_calibration(method)
        elif model.calibration is None and model.builtin_samples is not None:
            yield from self.builtin(method)

    def verifies_on_what_passes_see(self, method: Method) -> bool:
        model = method.group.model if method.group.has_sequences else method.model
        if not self._verifies or model.evaluation is not None:
            return False
        if model.calibration is None:
            return model.builtin_samples is not None and model.builtin_calibration is None
        return not (self._hides_from_search or _reads_raw_data(model))

    def for_verification(self, method: Method) -> tuple[str, Iterable[Sample]]:
        """Their name in the manifest, and the samples."""
        name, found = ("held-out", self._split(method)[1]) if self._hides_from_search else self._best(method)
        return name, self.affordable(method, found)

    def affordable(self, method: Method, found: Iterable[Any], most: int = EMULATED_SAMPLES) -> Iterable[Any]:
        """As many as the runner can be given."""
        return for_emulator(found, most, self._context) if method.is_emulated and not self._most else found

    def for_search(self, method: Method) -> list[Sample]:
        found = self._split(method)[0] if self._hides_from_search else self._best(method)[1]
        return list(itertools.islice(found, VERIFIED_SAMPLES))

    def _calls(self, method: Method, name: str, found: Iterable[CallSequence]) -> tuple[str, Iterable[Sample]]:
        """The method's own calls in the sequences, or its example if they have none."""
        calls = calls_of(method.name, method.group, found)
        if (first := next(calls, None)) is None:
            return "example", [Sample("the example", method.example)]
        return name, itertools.chain([first], calls)

    def _split(self, method: Method) -> tuple[Iterable[Sample], Iterable[Sample]]:
        """For a search, and for its proof. The split is the same under every recipe."""
        model, held = method.model, list[Sample]()
        if model.calibration is not None and model.evaluation is None:
            rest = _holding_out(self.stream("calibration", method), held)
            seen = [sample for number, sample in enumerate(rest) if number < VERIFIED_SAMPLES]
        else:
            found = list(self._best(method)[1])
            if model.calibration is not None and len(found) < _FEWEST_TO_HALVE:
                return self.stream("calibration", method), found
            seen, held = found[::2], found[1::2]
        if not held:
            raise UsageError(
                "There is only one sample, so none can be held out to prove the result on.",
                "Give real samples with --eval or --calibrate.",
                code="bad-samples",
            )
        return seen, held

    def _best(self, method: Method) -> tuple[str, Iterable[Sample]]:
        if method.group.has_sequences:
            name, calls = self._calls(method, *self.sequences(method).for_verification())
            return name, itertools.islice(calls, VERIFIED_SAMPLES)
        model, calibration = method.model, method.calibration or Calibration("")
        if model.evaluation is not None:
            return "evaluation", self.stream("evaluation", method)
        if calibration.held_out:
            return "held-out", calibration.held_out
        if calibration.first_samples:
            return "calibration", calibration.first_samples
        if model.calibration is not None:
            return "calibration", itertools.islice(self.stream("calibration", method), VERIFIED_SAMPLES)
        if model.builtin_samples is not None:
            self._context.note("No samples were given, so a few built-in ones were used. Give your own with --eval.")
            return "built-in", self.builtin(method)
        return "example", [Sample("the example", method.example)]


def _reads_raw_data(model: Model) -> bool:
    return model.builtin_samples is not None or model.preprocess is not None


def _holding_out(data: Iterable[Sample], held: list[Sample]) -> Iterator[Sample]:
    """``data`` without every fifth sample, which goes to ``held``. Of two to four samples, the last does."""
    for number, (sample, following) in enumerate(itertools.pairwise(itertools.chain(data, [None])), 1):
        assert sample is not None
        is_last_chance = following is None and number > 1 and not held
        if (number % HOLD_OUT_EVERY == 0 and len(held) < VERIFIED_SAMPLES) or is_last_chance:
            held.append(dataclasses.replace(sample, label=f"held-out {sample.label}"))
        else:
            yield sample
