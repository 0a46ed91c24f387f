"""Run a method and its float model side by side, and sum up the differences."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from etx.data.samples import Sample
from etx.errors import RunError, UsageError, VerificationError, boundary
from etx.graph import programs
from etx.job.method import Method
from etx.job.recorder import Recorder
from etx.job.request import Floors
from etx.job.selection import Selection
from etx.verification.metrics import ErrorStats, compare, without_padding
from etx.verification.probes import Probe, probes

# The quantized graph is slow in PyTorch, and a few samples show whether the program follows it.
_SIMULATED_SAMPLES = 8


@dataclass
class Measurement:
    """Each list of statistics has one for each output."""

    method: Method
    data: str
    totals: list[ErrorStats]
    # The quantized graph, and the program on those same samples, each against the float model.
    simulated: list[ErrorStats]
    beside_simulated: list[ErrorStats]
    samples: int = 0
    worst: Sample | None = None
    probes: list[tuple[Probe, list[ErrorStats]]] = field(default_factory=list)


def measure(
    method: Method, run: Callable[[list[Any]], Sequence[Any]], selection: Selection, floors: Floors, recorder: Recorder
) -> Measurement:
    data, samples = selection.for_verification(method)
    empty = [ErrorStats()] * len(method.signature.outputs)
    result = Measurement(method, data, empty, empty, empty)
    axes = class_axes(method, floors)
    reference = method.reference()
    simulation = programs.eager(method.simulation) if method.simulation else None

    def expect(sample: Sample) -> Sequence[torch.Tensor]:
        remedy = "Narrow the dynamic range." if isinstance(sample, Probe) else "Remove or correct that sample."
        with boundary(f"The float model itself fails on {sample.label}", remedy, UsageError, code="bad-samples"):
            return reference(sample.tensors)

    def observe(sample: Sample, expected: Sequence[torch.Tensor]) -> list[ErrorStats]:
        try:
            actual = method.signature.run(run, sample.tensors)
        except RunError as error:
            remedy = error.remedy or "Run with --debug for the graph of each stage, or try another recipe."
            raise VerificationError(
                f"Verification of {method.name} failed on {sample.label}. {error.cause}", remedy, code=error.code
            ) from error
        return output_stats(method, sample, expected, actual, axes)

    first, worst_db = None, float("inf")
    for sample in samples:
        recorder.progress(f"Verifying, sample {result.samples + 1}")
        expected = expect(sample)
        found = observe(sample, expected)
        result.totals = added(result.totals, found)
        if simulation and result.samples < _SIMULATED_SAMPLES:
            with boundary("The quantized graph fails in PyTorch", code="quantization-failed"):
                simulated = output_stats(method, sample, expected, simulation(sample.tensors), axes)
            result.simulated = added(result.simulated, simulated)
            result.beside_simulated = added(result.beside_simulated, found)
        if (lowest := min(map(score, found))) < worst_db:
            result.worst, worst_db = sample, lowest
        first = first or sample
        result.samples += 1

    assert first is not None
    for probe in probes(method, first):
        try:
            expected = expect(probe)
        except UsageError:
            if probe.required:
                raise
            continue
        result.probes.append((probe, observe(probe, expected)))
    return result


def score(stats: ErrorStats) -> float:
    """The statistics in decibels, by which to rank. Integer outputs that differ rank below any usable float."""
    return stats.sqnr_db if stats.elements or stats.noise or stats.agreed == stats.decisions else 0.0


def output_stats(
    method: Method, sample: Sample, expected: Sequence[Any], actual: Sequence[Any], axes: Sequence[int | None]
) -> list[ErrorStats]:
    remedy = "If the model branches on a size, narrow the dynamic range. Otherwise try another recipe."
    if not len(actual) == len(expected) == len(axes):
        raise VerificationError(
            f"On {sample.label} the program gives {len(actual)} outputs, and the model {len(expected)}.",
            remedy,
            code="wrong-shape",
        )
    for spec, wanted, got in zip(method.signature.outputs, expected, actual, strict=True):
        if not isinstance(got, torch.Tensor) or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            shown = f"{got.dtype} {list(got.shape)}" if isinstance(got, torch.Tensor) else type(got).__name__
            raise VerificationError(
                f"On {sample.label} the program's {spec.name} is {shown}, "
                f"and the model's {wanted.dtype} {list(wanted.shape)}.",
                remedy,
                code="wrong-shape",
            )
    inputs = dict(zip((spec.name for spec in method.signature.inputs), sample.tensors, strict=True))
    masks = [inputs.get(method.model.padding.get(spec.name, "")) for spec in method.signature.outputs]
    return [compare(*without_padding(*column)) for column in zip(expected, actual, axes, masks, strict=True)]


def added(totals: list[ErrorStats], more: list[ErrorStats]) -> list[ErrorStats]:
    return [total + stats for total, stats in zip(totals, more, strict=True)]


def class_axes(method: Method, floors: Floors) -> list[int | None]:
    """For each output that holds logits, the axis of its classes.

    Logits are known by their name, or are a model's only output, unnamed and shaped [batch, classes]. If the
    user set a floor on agreement and there are none, the first output that could be is taken.
    """
    outputs, forced = method.signature.outputs, floors.min_agreement is not None
    possible = [spec for spec in outputs if "float" in spec.dtype and spec.shape and spec.shape[-1] != 1]
    logits = [spec for spec in possible if re.search("logit|prob", spec.name, re.IGNORECASE)]
    if not logits and (forced or [(spec.name, len(spec.shape)) for spec in outputs] == [("output", 2)]):
        logits = possible[:1]
    return [None if spec not in logits else 1 if len(spec.shape) == 4 else -1 for spec in outputs]
