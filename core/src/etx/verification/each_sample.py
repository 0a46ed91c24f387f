"""Compute the figures that a sum over all samples would hide: the weakest sample, and agreement on clear decisions."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from etx.graph.nodes import calls, short_name
from etx.job.method import Method
from etx.sqnr import decibels
from etx.verification.decisions import Decisions
from etx.verification.error_stats import ErrorStats, compare, without_padding
from etx.verification.output_layout import OutputLayout
from etx.verification.variation import Variation

# With fewer samples than this, neither their mean nor a share of them is reliable.
FEWEST_SAMPLES = 8
# In an output with so few columns, each column may be a separate quantity. A column is judged alone if it has a large
# offset, which means that its power is this many times its variance.
_MAX_COLUMNS, _OFFSET_POWER = 8, 64
_RANKINGS = ("topk", "sort", "argsort")


class Series(NamedTuple):
    """A series is one output, given by its index, or one column of that output's last axis."""

    output: int
    column: int | None

    def of(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return outputs[self.output] if self.column is None else outputs[self.output][..., self.column, None]


class Weakest(NamedTuple):
    """The SQNR of one series in one sample. The signal is measured around the mean of all samples."""

    sqnr_db: float
    sample: int
    series: Series


class EachSample:
    """This collects the errors of each sample separately.

    ``class_axes`` has the class axis of each output that holds logits. The outputs in ``boxes`` have one row per box.
    """

    def __init__(self, method: Method, class_axes: Sequence[int | None], boxes: Collection[int]) -> None:
        self._method, self._axes, self._variations = method, class_axes, dict[Series, Variation]()
        outputs = method.signature.outputs
        judged = [index for index, spec in enumerate(outputs) if index not in boxes and "float" in spec.dtype]
        for index, shape in ((index, outputs[index].shape) for index in judged):
            width = shape[-1] if len(shape) <= 2 and shape and isinstance(shape[-1], int) else 0
            for column in (None, *range(width if 1 < width <= _MAX_COLUMNS else 0)):
                self._variations[Series(index, column)] = Variation(shape)
        self._decisions = {index: Decisions() for index in judged if class_axes[index] is not None}
        # These are indexed by sample, and then by output or by series.
        self.stats: list[Sequence[ErrorStats]] = []
        self._of_series: list[dict[Series, ErrorStats]] = []

    def add(
        self,
        expected: Sequence[Any],
        actual: Sequence[Any],
        layouts: Sequence[OutputLayout],
        stats: Sequence[ErrorStats],
    ) -> None:
        self.stats.append(stats)
        self._of_series.append({})
        for series, variation in self._variations.items():
            real = layouts[series.output].real
            if series.column is None or real is None:
                variation.add(series.of(expected), real)
                self._of_series[-1][series] = _stats(series, expected, actual, stats)
        for index, decisions in self._decisions.items():
            wanted, got, axis = without_padding(expected[index], actual[index], self._axes[index], layouts[index].real)
            decisions.add(wanted, got, axis or 0)

    @functools.cached_property
    def _signals(self) -> dict[Series, list[float | None]]:
        """For each series and sample, the mean square distance from the mean of all samples."""
        if len(self.stats) < FEWEST_SAMPLES:
            return {}
        found = {series: self._variations[series].signals() for series in self._of_series[0]}

        def has_offset(series: Series) -> bool:
            power = sum(stats[series].rms ** 2 for stats in self._of_series)
            return power > _OFFSET_POWER * sum(signal or 0 for signal in found[series])

        return {series: signals for series, signals in found.items() if series.column is None or has_offset(series)}

    @functools.cached_property
    def weakest_first(self) -> list[Weakest]:
        """The SQNR of each series in each sample, lowest first."""
        found = (
            Weakest(decibels(signal, self._of_series[sample][series].rms_error ** 2), sample, series)
            for series, signals in self._signals.items()
            for sample, signal in enumerate(signals)
            if signal
        )
        return sorted(found, key=lambda item: item.sqnr_db)

    def sqnrs_with_outputs(
        self, sample: int, expected: Sequence[Any], actual: Sequence[Any], stats: Sequence[ErrorStats]
    ) -> Iterator[float]:
        """Yield the SQNR that each series would have if this sample had produced ``actual``."""
        for series, signals in self._signals.items():
            if signal := signals[sample]:
                yield decibels(signal, _stats(series, expected, actual, stats).rms_error ** 2)

    @functools.cached_property
    def clear_decisions(self) -> dict[int, ErrorStats]:
        """The agreement of each output without its near ties. For integers and paired rows, all decisions count.

        Their near ties are not known. The later positions of a ranking are nearly always near ties, so the integer
        outputs of a model that ranks are left out.
        """
        if len(self.stats) < FEWEST_SAMPLES:
            return {}
        ranks = any(short_name(node) in _RANKINGS for node in calls(self._method.first_graph.graph_module))
        totals = enumerate(sum(column, ErrorStats()) for column in zip(*self.stats, strict=True))
        found = {output: stats for output, stats in totals if stats.rows or not (stats.elements or ranks)}
        found |= {output: decisions.clear() for output, decisions in self._decisions.items()}
        return {output: stats for output, stats in found.items() if stats.decisions}


def _stats(series: Series, expected: Sequence[Any], actual: Sequence[Any], whole: Sequence[ErrorStats]) -> ErrorStats:
    return whole[series.output] if series.column is None else compare(series.of(expected), series.of(actual))
