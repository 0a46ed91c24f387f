"""Run a method and its float model side by side, and sum up the differences."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from etx.data.samples import Sample, as_samples
from etx.errors import RunError, UsageError, VerificationError, boundary
from etx.job.method import Function, Method
from etx.job.recorder import Recorder
from etx.job.request import Floors
from etx.spec.extensions import ProbeSource, Scorer
from etx.verification import alignment, blame, probes
from etx.verification.each_sample import EachSample
from etx.verification.error_stats import ErrorStats, compare, without_padding
from etx.verification.output_layout import OutputLayout, layouts_of
from etx.verification.parts import Part, Parts
from etx.verification.probes import Probe

# The quantized graph is slow in PyTorch, and a few samples show whether the program follows it.
_SIMULATED_SAMPLES, _SIMULATED_IF_SLOW = 8, 2
# To find the step at fault, samples are kept until their outputs have this many elements in all.
_KEPT_VALUES = 4096
_KEPT_BYTES = 100_000_000
SCORER_FAILED = "A plugin's scorer failed"


class ErrorTotals:
    """This accumulates the errors of each output and of its parts, over any number of samples.

    With ``tracks_samples``, it also keeps the figures of each sample in ``each``.
    """

    def __init__(self, method: Method, floors: Floors, tracks_samples: bool = False) -> None:
        self._method, self._class_axes = method, class_axes(method, floors)
        self._is_exact = is_exact(method, floors)
        self.whole = [ErrorStats()] * len(method.signature.outputs)
        # An axis of paired rows is not a channel axis, and its length is the number of pairs.
        outputs = method.signature.outputs
        self._rows = alignment.row_axes(method)
        self._parts = [
            Parts([axis for axis in _channel_axes(spec.shape) if axis > self._rows.get(index, -1)])
            for index, spec in enumerate(outputs)
        ]
        self.each, self._is_of_samples = EachSample(method, self._class_axes, self._rows), tracks_samples

    def add(self, sample: Sample, expected: Sequence[Any], actual: Sequence[Any]) -> tuple[list[ErrorStats], float]:
        """Add a sample. Return its own statistics, and the decibels of its worst output or part, for ranking."""
        expected, actual, counts = alignment.pair(self._method, expected, actual, self._is_exact)
        check_shapes(self._method, sample, expected, actual)
        layouts = layouts_of(self._method, sample.tensors, expected)
        layouts = [OutputLayout() if index in self._rows else where for index, where in enumerate(layouts)]
        axes = [None if index in self._rows else axis for index, axis in enumerate(self._class_axes)]
        columns = zip(expected, actual, axes, (where.real for where in layouts), strict=True)
        found = added([compare(*without_padding(*column)) for column in columns], counts)
        self.whole = added(self.whole, found)
        if self._is_of_samples:
            self.each.add(expected, actual, layouts, found)
        scores = list(map(score, found))
        for parts, wanted, got, where in zip(self._parts, expected, actual, layouts, strict=True):
            if wanted.is_floating_point() and wanted.numel():
                scores += [part.stats.sqnr_db for part in parts.add_sample(wanted, got, where).found()]
        return found, min(scores)

    @property
    def parts(self) -> list[list[Part]]:
        return [parts.found() for parts in self._parts]


@dataclass
class Measurement:
    """Everything that ``measure`` found for one method. Each list of statistics has one entry per output."""

    method: Method
    data: str
    first: Sample
    totals: list[ErrorStats]
    parts: list[list[Part]]
    # The errors of the quantized graph, and of the program on the same samples, both against the float model.
    simulated: list[ErrorStats]
    beside_simulated: list[ErrorStats]
    samples: int
    # This ends with the worst sample. Before it come the first few samples or, with state, all the earlier ones.
    up_to_worst: list[Sample]
    each: EachSample
    # The first samples, as many as the memory budget allows.
    kept: list[Sample]
    # For each probe, the calls that end with it, and its errors.
    probes: list[tuple[list[Sample], ErrorTotals]] = field(default_factory=list)

    def outputs(self) -> Iterator[tuple[ErrorStats, list[Part]]]:
        return zip(self.totals, self.parts, strict=True)

    @property
    def sizes(self) -> list[str]:
        return [calls[-1].label for calls, _ in self.probes if getattr(calls[-1], "is_resized", False)]


def measure(
    method: Method,
    run: Function,
    data: str,
    samples: Iterable[Sample],
    floors: Floors,
    recorder: Recorder,
    scorers: Sequence[Scorer] = (),
    sources: Sequence[ProbeSource] = (),
) -> Measurement:
    """Compare the program with the model on the samples and on probes. ``data`` names the samples in the manifest."""
    totals, of_simulation = ErrorTotals(method, floors, tracks_samples=method.is_quantized), ErrorTotals(method, floors)
    every, held_bytes = list[Sample](), 0
    reference = method.reference()
    simulated = (stage for stage in method.stages if stage.program is method.simulation)
    simulation = next((stage.start(bool(method.state)) for stage in simulated), None)
    most_simulated = _SIMULATED_IF_SLOW if probes.is_slow(method) else _SIMULATED_SAMPLES
    beside_simulated = totals.whole
    kept, up_to_worst, worst_db, count = list[Sample](), list[Sample](), float("inf"), 0

    def expect(sample: Sample) -> Sequence[torch.Tensor]:
        remedy = "Narrow the dynamic range." if isinstance(sample, Probe) else "Remove or correct that sample."
        with boundary(f"The float model itself fails on {sample.label}", remedy, UsageError, code="bad-samples"):
            return reference(sample.tensors)

    def run_and_compare(
        sample: Sample, expected: Sequence[torch.Tensor], into: ErrorTotals
    ) -> tuple[list[ErrorStats], float]:
        calls = [*kept, sample] if method.state else [sample]
        try:
            found = into.add(sample, expected, actual := run_program(method, run, calls, sample.label))
        except VerificationError as error:
            raise blame.with_inputs(error, method, calls) from error.__cause__
        # Outputs that are not finite fail verification, which says more than a metric would.
        if into is totals and all(stats.max_error < float("inf") for stats in found[0]):
            with boundary(SCORER_FAILED, code="plugin-failed"):
                for scorer in scorers:
                    scorer.add(sample, expected, actual)
        return found

    for count, sample in enumerate(samples, 1):
        recorder.progress(f"Verifying, sample {count}")
        expected = expect(sample)
        found, lowest = run_and_compare(sample, expected, totals)
        for source in sources:
            source.add(sample, is_probe=False)
        if simulation and count <= most_simulated:
            with boundary("The quantized graph fails in PyTorch", code="quantization-failed"):
                of_simulation.add(sample, expected, simulation(sample.tensors))
            beside_simulated = added(beside_simulated, found)
        if lowest < worst_db:
            up_to_worst, worst_db = [*kept, sample], lowest
        if method.state or len(kept) * max(sum(output.numel() for output in expected), 1) < _KEPT_VALUES:
            kept.append(sample)
        if method.state or held_bytes < _KEPT_BYTES:
            every.append(sample)
            held_bytes += sum(tensor.nbytes for tensor in sample.tensors)

    first = kept[0]
    result = Measurement(
        method,
        data,
        first,
        totals.whole,
        totals.parts,
        of_simulation.whole,
        beside_simulated,
        count,
        up_to_worst,
        totals.each,
        every,
    )
    for probe in _probes(method, first, sources):
        try:
            wanted: Sequence[torch.Tensor] | None = expect(probe)
        except UsageError:
            wanted = expect(probe := probes.with_indices_inside(method, probe)) if probe.required else None
        is_guess = not (probe.required or probe.is_resized)
        # A quantized program cannot produce NaN or Inf, so an optional probe that expects them is skipped.
        if wanted is None or (is_guess and method.is_quantized and not all(x.isfinite().all() for x in wanted)):
            if method.state:
                break  # The model's state may have moved on, and the program's has not.
            continue
        for source in sources:
            source.add(probe, is_probe=True)
        result.probes.append(([*(kept if method.state else [first]), probe], ErrorTotals(method, floors)))
        run_and_compare(probe, wanted, result.probes[-1][1])
        kept += [probe] if method.state else []
    return result


def _probes(method: Method, first: Sample, sources: Sequence[ProbeSource]) -> Iterator[Probe]:
    """Yield the probes that resemble real inputs, on which the program must therefore match the model."""
    # A constant input beside others may be a mask, so it gets no noise. Noise would also leave a calibrated range.
    base = probes.varied(first) if all(map(probes.is_flat, first.tensors)) and not method.is_quantized else first
    yield from probes.at_other_sizes(method, base)
    # Without state, the probes with other values already serve as later calls.
    later = probes.calls_through_state(method) if method.state or not any(probes.with_other_values(first, 1)) else 0
    yield from probes.later_calls(first, later)
    offered = as_samples((inputs for source in sources for inputs in source.realistic(first)), method.signature)
    for sample in itertools.chain(method.calibration.probes if method.calibration else (), offered):
        yield Probe(sample.label, sample.tensors, required=False)


def is_exact(method: Method, floors: Floors) -> bool:
    """Tell whether the program computes in float32 throughout."""
    return not (method.is_quantized or method.is_half or floors.recipe_sqnr is not None)


def run_program(method: Method, run: Function, calls: Sequence[Sample], label: str) -> list[Any]:
    """Make the last of ``calls`` and return its outputs. The earlier calls have been made already."""
    try:
        return method.signature.run(run, calls[-1].tensors)  # type: ignore[arg-type]
    except RunError as error:
        remedy = error.remedy or "Run with --debug for the graph of each stage, or try another recipe."
        failure = VerificationError(
            f"Verification of {method.name} failed on {label}. {error.cause}", remedy, code=error.code
        )
        raise blame.with_inputs(failure, method, calls) from error


def score(stats: ErrorStats) -> float:
    """Return a score in decibels for ranking. Integer outputs that differ rank below any usable float output."""
    if stats.rows and stats.agreed < stats.decisions:
        return min(stats.sqnr_db, 0.0)
    return stats.sqnr_db if stats.elements or stats.noise or stats.agreed == stats.decisions else 0.0


def check_shapes(method: Method, sample: Sample, expected: Sequence[Any], actual: Sequence[Any]) -> None:
    remedy = "If the model branches on a size, narrow the dynamic range. Otherwise try another recipe."
    if not len(actual) == len(expected) == len(method.signature.outputs):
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


def added(totals: list[ErrorStats], more: list[ErrorStats]) -> list[ErrorStats]:
    return [total + stats for total, stats in zip(totals, more, strict=True)]


def _channel_axes(shape: Sequence[Any]) -> list[int]:
    """Return the axes that may hold channels: the second and the last, if their size is static and over 1."""
    axes = {1, len(shape) - 1} & set(range(len(shape)))
    return [axis for axis in sorted(axes) if isinstance(shape[axis], int) and shape[axis] > 1]


def class_axes(method: Method, floors: Floors) -> list[int | None]:
    """Return the class axis of each output that holds logits, and None for each other output.

    An output holds logits if its name says so, or if it is the only output, unnamed and shaped [batch, classes]. If
    none does and the user set a floor on agreement, the first output that could hold logits is taken.
    """
    outputs, forced = method.signature.outputs, floors.min_agreement is not None
    possible = [spec for spec in outputs if "float" in spec.dtype and spec.shape and spec.shape[-1] != 1]
    logits = [spec for spec in possible if re.search("logit|prob", spec.name, re.IGNORECASE)]
    if not logits and (forced or [(spec.name, len(spec.shape)) for spec in outputs] == [("output", 2)]):
        logits = possible[:1]
    return [None if spec not in logits else 1 if len(spec.shape) == 4 else -1 for spec in outputs]
