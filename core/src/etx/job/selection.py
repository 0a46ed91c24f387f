"""Choose the samples on which an export calibrates, searches and verifies."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from etx.data import samples
from etx.data.samples import Sample
from etx.errors import UsageError
from etx.job.method import Calibration, Method
from etx.job.request import Request
from etx.spec.context import Context
from etx.spec.metrics import Kind
from etx.spec.records import Model

# Raw data, such as a folder of photographs, is often far larger than an export needs.
DEFAULT_MAX_SAMPLES = 200
# With no evaluation samples, verification takes this many of the calibration samples.
VERIFIED_SAMPLES = 32
# Under an emulator it takes only this many, unless the user sets a limit.
EMULATED_SAMPLES = 8
_HOLD_OUT_EVERY = 5
# A search is better run on evaluation samples, because those that set the ranges are never clipped by them.
_FEWEST_TO_HALVE = 16


class Selection:
    """The one policy for samples, whether each is a single call or a plugin's ``SampleSource`` reads it.

    Methods named ``for_...`` give the calls of one method. ``stream`` and those named ``whole_...`` give whole samples.
    A name that comes with samples is the one that the manifest records. ``scored_as`` overrides the request's.
    """

    def __init__(self, request: Request, context: Context, scored_as: Kind | None = None) -> None:
        self.request, self.context, self._scored_as = request, context, scored_as

    def stream(self, role: str, method: Method, for_passes: bool = False) -> Iterator[Any]:
        """Read the ``calibration``, ``evaluation``, ``built-in`` or ``built-in calibration`` samples."""
        model, source = _model_of(method), method.group.source
        if is_built_in := role.startswith("built-in"):
            make: Any = model.builtin_samples if role == "built-in" else model.builtin_calibration
            signature = next(iter(method.group.signatures.values())) if source else method.signature
            given, kind = make(samples.described(signature)), None
        else:
            given, kind = getattr(model, role), self.request.scored_as
            if kind and (source or (role == "calibration" and model.evaluation is not None)):
                kind = self._scored_as or "vectors"  # That kind needs no labels.
        if source:
            found = source.read(role, given, method, self.context, kind, for_passes)
        else:
            found = samples.stream(role, given, method.signature, model, self.context, kind)
        is_raw = isinstance(given, str | os.PathLike) and (source or _reads_raw_data(model))
        if is_built_in or not (limit := self.request.max_samples or (is_raw and DEFAULT_MAX_SAMPLES)):
            return found
        return self._first(
            found, limit, f"Only {limit} of the {role} samples were used. --max-samples raises the limit."
        )

    def for_calibration(self, method: Method, held_out: list[Any]) -> tuple[str, Iterable[Sample]]:
        """Give the samples that set the ranges. Those that are held out go to ``held_out`` as they are read."""
        model = _model_of(method)
        if self.request.calibrates_on_example(method.name):
            return _the_example(method)
        if model.calibration is not None:
            name, found = "samples", self._calibration(method, held_out, self._holds_out(model))
        elif model.builtin_samples is not None:
            self.context.note("Ranges were measured on a few built-in samples. Give your own with --calibrate.")
            name, found = "built-in", self.stream("built-in", method)
        else:
            raise self._no_calibration_data(method, "there are none")
        if (calls := self._calls_if_any(method, found)) is None:
            raise self._no_calibration_data(method, "no sample calls it")
        return name, calls

    def for_passes(self, method: Method) -> Iterator[Sample]:
        """Give the user's calibration samples that are not held out, and then the model's own."""
        model = _model_of(method)
        if self.request.calibrates_on_example(method.name):
            yield from _the_example(method)[1]
            return
        if model.calibration is not None:
            holds_out = self._holds_out(model) or (self.request.hold_out and model.evaluation is None)
            yield from self._calls(method, self._calibration(method, [], holds_out, for_passes=True))
        if model.builtin_calibration is not None:
            yield from self._calls(method, self.stream("built-in calibration", method, for_passes=True))
        elif model.calibration is None and model.builtin_samples is not None:
            yield from self._calls(method, self.stream("built-in", method, for_passes=True))

    def verifies_on_what_passes_see(self, method: Method) -> bool:
        model = _model_of(method)
        if not self.request.verify or model.evaluation is not None:
            return False
        if model.calibration is None:
            return model.builtin_samples is not None and model.builtin_calibration is None
        return not (self.request.hold_out or _reads_raw_data(model))

    def whole_for_verification(
        self, method: Method, most_if_emulated: int = EMULATED_SAMPLES
    ) -> tuple[str, Iterable[Any]]:
        name, found = ("held-out", self._split(method)[1]) if self.request.hold_out else self._best(method)
        if method.is_emulated and not self.request.max_samples:
            note = f"Emulation is slow, so only {most_if_emulated} samples were verified on. --max-samples takes more."
            found = self._first(iter(found), most_if_emulated, note)
        return name, found

    def for_verification(self, method: Method) -> tuple[str, Iterable[Sample]]:
        name, found = self.whole_for_verification(method)
        if not method.group.source:
            return name, found
        calls = self._calls_if_any(method, found)
        most = EMULATED_SAMPLES if method.is_emulated and not self.request.max_samples else VERIFIED_SAMPLES
        return _the_example(method) if calls is None else (name, itertools.islice(calls, most))

    def whole_for_search(self, method: Method) -> list[Any]:
        found = self._split(method)[0] if self.request.hold_out else self._best(method)[1]
        return list(itertools.islice(found, VERIFIED_SAMPLES))

    def for_search(self, method: Method) -> list[Sample]:
        calls = self._calls_if_any(method, self.whole_for_search(method))
        return list(itertools.islice(calls or _the_example(method)[1], VERIFIED_SAMPLES))

    def _holds_out(self, model: Model) -> bool:
        return _reads_raw_data(model) and model.evaluation is None and self.request.verify

    def _calibration(self, method: Method, held: list[Any], holds_out: bool, for_passes: bool = False) -> Iterator[Any]:
        found = self.stream("calibration", method, for_passes)
        return _holding_out(found, held) if holds_out else found

    def _first(self, found: Iterator[Any], count: int, note: str) -> Iterator[Any]:
        yield from itertools.islice(found, count)
        if next(found, None) is not None:
            self.context.note(note)

    def _calls(self, method: Method, found: Iterable[Any]) -> Iterator[Sample]:
        if (source := method.group.source) is None:
            return iter(found)
        return samples.as_samples((call for sample in found for call in source.calls(method, sample)), method.signature)

    def _calls_if_any(self, method: Method, found: Iterable[Any]) -> Iterator[Sample] | None:
        calls = self._calls(method, found)
        if not method.group.source:
            return calls
        return None if (first := next(calls, None)) is None else itertools.chain([first], calls)

    def _no_calibration_data(self, method: Method, reason: str) -> UsageError:
        what = "the model" if method.name == "forward" else method.name
        return UsageError(
            f"{self.context.recipe} measures the ranges of values in {what} on samples, and {reason}.",
            "Give real inputs with --calibrate or calibration=. If the example's values are as large as real ones get, "
            'use --calibrate example, or calibration="example".',
            code="no-calibration-data",
        )

    def _split(self, method: Method) -> tuple[Iterable[Any], Iterable[Any]]:
        """Divide the samples between a search and its proof, in the same way under every recipe."""
        model, held = _model_of(method), list[Any]()
        if model.calibration is not None and model.evaluation is None:
            rest = self._calibration(method, held, holds_out=True)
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

    def _best(self, method: Method) -> tuple[str, Iterable[Any]]:
        """Give the samples that say most about the program's accuracy."""
        model, calibration = _model_of(method), method.calibration or Calibration("")
        if model.evaluation is not None:
            return "evaluation", self.stream("evaluation", method)
        if method.group.source:  # A source can read its samples again, and a metric may need them in another form.
            calibration = Calibration("", held_out=self.held_out(method))
        if calibration.held_out:
            return "held-out", calibration.held_out
        if calibration.first_samples:
            return "calibration", calibration.first_samples
        if model.calibration is not None:
            return "calibration", itertools.islice(self.stream("calibration", method), VERIFIED_SAMPLES)
        if model.builtin_samples is not None:
            self.context.note("No samples were given, so a few built-in ones were used. Give your own with --eval.")
            return "built-in", self.stream("built-in", method)
        return ("example", []) if method.group.source else _the_example(method)

    def held_out(self, method: Method) -> list[Any]:
        """Read the calibration samples once more, for those that calibration does not see."""
        model, held = _model_of(method), list[Any]()
        if model.calibration is not None and self._holds_out(model):
            for _ in self._calibration(method, held, holds_out=True):
                if len(held) == VERIFIED_SAMPLES:
                    break
        return held


def _model_of(method: Method) -> Model:
    return method.group.model if method.group.source else method.model


def _the_example(method: Method) -> tuple[str, list[Sample]]:
    return "example", [Sample("the example", method.example)]


def _reads_raw_data(model: Model) -> bool:
    return model.builtin_samples is not None or model.preprocess is not None


def _holding_out(data: Iterable[Any], held: list[Any]) -> Iterator[Any]:
    """Yield ``data`` without every fifth sample, which goes to ``held``. Of two to four samples, the last one does."""
    for number, (sample, following) in enumerate(itertools.pairwise(itertools.chain(data, [None])), 1):
        is_last_chance = following is None and number > 1 and not held
        if (number % _HOLD_OUT_EVERY or len(held) == VERIFIED_SAMPLES) and not is_last_chance:
            yield sample
        elif isinstance(sample, Sample):
            held.append(dataclasses.replace(sample, label=f"held-out {sample.label}"))
        else:
            held.append(sample)
