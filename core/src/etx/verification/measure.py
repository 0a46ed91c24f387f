"""Run a method and its float model side by side, and tally the differences."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from etx import graphs
from etx.data.samples import Sample
from etx.errors import RunError, UsageError, VerificationError, boundary
from etx.job import Job
from etx.pipeline.method import Method
from etx.verification import cases
from etx.verification.metrics import Tally, compare, without_padding

# The quantized graph is slow in PyTorch, and a few samples show whether the program follows it.
_SIMULATED_SAMPLES = 8


@dataclass
class Measurement:
    """Each list of tallies has one for each output."""

    method: Method
    data: str
    totals: list[Tally]
    # The quantized graph, and the program on those same samples, each against the float model.
    simulated: list[Tally]
    beside_simulated: list[Tally]
    samples: int = 0
    worst: Sample | None = None
    probes: list[tuple[Sample, list[Tally]]] = field(default_factory=list)


def measure(job: Job, method: Method, run: Callable[[list[Any]], Sequence[Any]]) -> Measurement:
    data, samples = cases.chosen_samples(job, method)
    empty = [Tally()] * len(method.signature.outputs)
    result = Measurement(method, data, empty, empty, empty)
    axes = class_axes(job, method)
    reference = method.reference()
    simulation = graphs.eager(method.simulation) if method.simulation else None

    def expect(sample: Sample) -> Sequence[torch.Tensor]:
        remedy = "Narrow the dynamic range." if isinstance(sample, cases.Probe) else "Remove or correct that sample."
        with boundary(f"The float model itself fails on {sample.label}", remedy, UsageError):
            return reference(sample.tensors)

    def observe(sample: Sample, expected: Sequence[torch.Tensor]) -> list[Tally]:
        try:
            actual = method.signature.run(run, sample.tensors)
        except RunError as error:
            remedy = error.remedy or "Run with --debug for the graph of each stage, or try another recipe."
            raise VerificationError(
                f"Verification of {method.name} failed on {sample.label}. {error.cause}", remedy
            ) from error
        return tallies(method, sample, expected, actual, axes)

    first, worst_db = None, float("inf")
    for sample in samples:
        job.progress(f"Verifying, sample {result.samples + 1}")
        expected = expect(sample)
        found = observe(sample, expected)
        result.totals = added(result.totals, found)
        if simulation and result.samples < _SIMULATED_SAMPLES:
            with boundary("The quantized graph fails in PyTorch"):
                simulated = tallies(method, sample, expected, simulation(sample.tensors), axes)
            result.simulated = added(result.simulated, simulated)
            result.beside_simulated = added(result.beside_simulated, found)
        if (lowest := min(map(score, found))) < worst_db:
            result.worst, worst_db = sample, lowest
        first = first or sample
        result.samples += 1

    assert first is not None
    for probe in cases.probes(method, first):
        try:
            expected = expect(probe)
        except UsageError:
            if probe.required:
                raise
            continue
        result.probes.append((probe, observe(probe, expected)))
    return result


def score(tally: Tally) -> float:
    """A tally in decibels, by which to rank. Integer outputs that differ rank below any usable float."""
    return tally.sqnr_db if tally.elements or tally.noise or tally.agreed == tally.decisions else 0.0


def tallies(
    method: Method, sample: Sample, expected: Sequence[Any], actual: Sequence[Any], axes: Sequence[int | None]
) -> list[Tally]:
    remedy = "If the model branches on a size, narrow the dynamic range. Otherwise try another recipe."
    if not len(actual) == len(expected) == len(axes):
        raise VerificationError(
            f"On {sample.label} the program gives {len(actual)} outputs, and the model {len(expected)}.", remedy
        )
    for spec, wanted, got in zip(method.signature.outputs, expected, actual, strict=True):
        if not isinstance(got, torch.Tensor) or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            came = f"{got.dtype} {list(got.shape)}" if isinstance(got, torch.Tensor) else type(got).__name__
            raise VerificationError(
                f"On {sample.label} the program's {spec.name} is {came}, "
                f"and the model's {wanted.dtype} {list(wanted.shape)}.",
                remedy,
            )
    inputs = dict(zip((spec.name for spec in method.signature.inputs), sample.tensors, strict=True))
    masks = [inputs.get(method.model.padding.get(spec.name, "")) for spec in method.signature.outputs]
    return [compare(*without_padding(*column)) for column in zip(expected, actual, axes, masks, strict=True)]


def added(totals: list[Tally], more: list[Tally]) -> list[Tally]:
    return [total + tally for total, tally in zip(totals, more, strict=True)]


def class_axes(job: Job, method: Method) -> list[int | None]:
    """For each output that holds logits, the axis of its classes.

    Logits are known by their name, or are a model's only output, unnamed and shaped [batch, classes]. If the
    user set a floor on agreement and there are none, the first output that could be is taken.
    """
    outputs, forced = method.signature.outputs, job.request.min_agreement is not None
    possible = [spec for spec in outputs if "float" in spec.dtype and spec.shape and spec.shape[-1] != 1]
    logits = [spec for spec in possible if re.search("logit|prob", spec.name, re.IGNORECASE)]
    if not logits and (forced or [(spec.name, len(spec.shape)) for spec in outputs] == [("output", 2)]):
        logits = possible[:1]
    return [None if spec not in logits else 1 if len(spec.shape) == 4 else -1 for spec in outputs]
