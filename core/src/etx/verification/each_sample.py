"""The figures that a sum over all samples would hide: the weakest sample, and agreement on the clear decisions."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from etx.program.signature import TensorSpec
from etx.verification.decisions import Decisions
from etx.verification.metrics import ErrorStats, decibels, without_padding
from etx.verification.places import Places
from etx.verification.variation import Variation

# With fewer, neither the samples' mean nor a share of them says much.
FEWEST_SAMPLES = 8


class Weakest(NamedTuple):
    """``sqnr_db`` is around the mean that all samples share. ``sample`` and ``output`` are numbers."""

    sqnr_db: float
    sample: int
    output: int


class EachSample:
    """``class_axes`` has the axis of each output that holds logits. Those in ``boxes`` have a row for each box."""

    def __init__(self, outputs: Sequence[TensorSpec], class_axes: Sequence[int | None], boxes: Collection[int]) -> None:
        judged = [index for index, spec in enumerate(outputs) if index not in boxes and "float" in spec.dtype]
        self._variations = {index: Variation(outputs[index].shape) for index in judged}
        self._axes = class_axes
        self._decisions = {index: Decisions() for index in judged if class_axes[index] is not None}
        # By sample, and then by output.
        self.stats: list[Sequence[ErrorStats]] = []

    def add(
        self, expected: Sequence[Any], actual: Sequence[Any], places: Sequence[Places], stats: Sequence[ErrorStats]
    ) -> None:
        self.stats.append(stats)
        for index, variation in self._variations.items():
            variation.add(expected[index], places[index].real)
        for index, decisions in self._decisions.items():
            wanted, got, axis = without_padding(expected[index], actual[index], self._axes[index], places[index].real)
            decisions.add(wanted, got, axis or 0)

    @functools.cached_property
    def signals(self) -> dict[int, list[float | None]]:
        """By float output and then by sample: the mean square around the mean that the samples share."""
        is_enough = len(self.stats) >= FEWEST_SAMPLES
        return {index: variation.signals() for index, variation in self._variations.items() if is_enough}

    @functools.cached_property
    def by_weakness(self) -> list[Weakest]:
        """Each float output of each sample, the weakest first."""
        return sorted(
            Weakest(decibels(signal, self.stats[sample][output].rms_error ** 2), sample, output)
            for output, signals in self.signals.items()
            for sample, signal in enumerate(signals)
            if signal
        )

    @functools.cached_property
    def clear_decisions(self) -> dict[int, ErrorStats]:
        """By output. Of integers and boxes it is not known which were near ties, so all of them count."""
        if len(self.stats) < FEWEST_SAMPLES:
            return {}
        totals = enumerate(sum(column, ErrorStats()) for column in zip(*self.stats, strict=True))
        found = {output: stats for output, stats in totals if stats.boxes or not stats.elements}
        found |= {output: decisions.clear() for output, decisions in self._decisions.items()}
        return {output: stats for output, stats in found.items() if stats.decisions}
