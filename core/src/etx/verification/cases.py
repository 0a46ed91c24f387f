"""What a method is verified on: samples, and probes made from them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from etx.data import selection
from etx.data.samples import Sample
from etx.errors import UsageError
from etx.job import Job
from etx.pipeline.calibrate import VERIFIED_SAMPLES
from etx.pipeline.method import Method
from etx.signature import Axis, packed, resized

# A search is better run on evaluation samples, because those that set the ranges are never clipped by them.
_FEWEST_TO_HALVE = 16


@dataclass(frozen=True)
class Probe(Sample):
    """A sample at another size, or run again. ``required`` is False where the model may refuse the size."""

    required: bool = True


def chosen_samples(job: Job, method: Method) -> tuple[str, Iterable[Sample]]:
    """What to verify on, and its name in the manifest."""
    return ("held-out", _split(job, method)[1]) if job.request.hold_out else _best(job, method)


def for_searching(job: Job, method: Method) -> list[Sample]:
    found = _split(job, method)[0] if job.request.hold_out else _best(job, method)[1]
    return list(itertools.islice(found, VERIFIED_SAMPLES))


def _split(job: Job, method: Method) -> tuple[Iterable[Sample], Iterable[Sample]]:
    """For a search, and for its proof. The split is the same under every recipe."""
    model, held = method.model, list[Sample]()
    stream = selection.stream(job, "calibration", model.calibration, method.signature, model)
    if model.calibration is not None and model.evaluation is None:
        rest = selection.holding_back(stream, held, VERIFIED_SAMPLES)
        seen = [sample for number, sample in enumerate(rest) if number < VERIFIED_SAMPLES]
    else:
        found = list(_best(job, method)[1])
        if model.calibration is not None and len(found) < _FEWEST_TO_HALVE:
            return stream, found
        seen, held = found[::2], found[1::2]
    if not held:
        raise UsageError(
            "There is only one sample, so none can be held out to prove the result on.",
            "Give real samples with --eval or --calibrate.",
        )
    return seen, held


def _best(job: Job, method: Method) -> tuple[str, Iterable[Sample]]:
    model = method.model
    if model.evaluation is not None:
        return "evaluation", selection.stream(job, "evaluation", model.evaluation, method.signature, model)
    if method.held_out:
        return "held-out", method.held_out
    if method.kept_samples:
        return "calibration", method.kept_samples
    if model.calibration is not None:
        stream = selection.stream(job, "calibration", model.calibration, method.signature, model)
        return "calibration", itertools.islice(stream, VERIFIED_SAMPLES)
    if model.builtin_samples is not None:
        job.context.note("No samples were given, so a few built-in ones were used. Give your own with --eval.")
        return "built-in", selection.builtin(job, method.signature, model)
    return "example", [Sample("the example", method.example)]


def probes(method: Method, sample: Sample) -> Iterator[Probe]:
    axes = {axis.name: axis for spec in method.signature.inputs for axis in spec.shape if isinstance(axis, Axis)}
    if axes:
        lowest, highest = dict.fromkeys(axes, 0), dict.fromkeys(axes, -1)
        # Each axis also goes to its top alone: two that are always equal would hide a mix-up between them.
        bounds = [lowest, highest, *(lowest | {name: -1} for name in axes if len(axes) > 1)]
        for steps in (*bounds, *method.suspect_sizes):
            tensors = []
            for spec, tensor in zip(method.signature.inputs, sample.tensors, strict=True):
                shape = [axis.sizes[steps[axis.name]] if isinstance(axis, Axis) else axis or 0 for axis in spec.shape]
                tensors.append(packed(resized(tensor, shape)))
            where = ", ".join(
                f"{spec.name} of shape {list(tensor.shape)}"
                for spec, tensor in zip(method.signature.inputs, tensors, strict=True)
                if any(isinstance(axis, Axis) for axis in spec.shape)
            )
            yield Probe(where, tensors, steps in bounds)
    # State, in a buffer or in a Python attribute that tracing froze, shows only from the second call on.
    yield Probe(f"a later call with {sample.label}", sample.tensors)
