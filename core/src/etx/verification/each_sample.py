"""The figures that a sum over all samples would hide: the weakest sample, and agreement on the clear decisions."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from etx.graph.nodes import calls, short_name
from etx.job.method import Method
from etx.spec.decibels import decibels
from etx.verification.decisions import Decisions
from etx.verification.error_stats import ErrorStats, compare, without_padding
from etx.verification.output_layout import OutputLayout
from etx.verification.variation import Variation

# With fewer, neither the samples' mean nor a share of them says much.
FEWEST_SAMPLES = 8
# So few columns may each be a quantity of its own. One is judged alone if its offset has this many times its power.
_MOST_COLUMNS, _OFFSET_POWER = 8, 64
_RANKINGS = ("topk", "sort", "argsort")


class Series(NamedTuple):
    """An output by its number, or one column of its last axis."""

    output: int
    column: int | None

    def of(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return outputs[self.output] if self.column is None else outputs[self.output][..., self.column, None]


class Weakest(NamedTuple):
    """``sqnr_db`` is around the mean that all samples share."""

    sqnr_db: float
    sample: int
    series: Series


class EachSample:
    """``class_axes`` has the axis of each output that holds logits. Those in ``boxes`` have a row for each box."""

    def __init__(self, method: Method, class_axes: Sequence[int | None], boxes: Collection[int]) -> None:
        self._method, self._axes, self._variations = method, class_axes, dict[Series, Variation]()
        outputs = method.signature.outputs
        judged = [index for index, spec in enumerate(outputs) if index not in boxes and "float" in spec.dtype]
        for index, shape in ((index, outputs[index].shape) for index in judged):
            width = shape[-1] if len(shape) <= 2 and shape and isinstance(shape[-1], int) else 0
            for column in (None, *range(width if 1 < width <= _MOST_COLUMNS else 0)):
                self._variations[Series(index, column)] = Variation(shape)
        self._decisions = {index: Decisions() for index in judged if class_axes[index] is not None}
        # By sample, and then by output or by series.
        self.stats: list[Sequence[ErrorStats]] = []
        self._of_series: list[dict[Series, ErrorStats]] = []

    def add(
        self,
        expected: Sequence[Any],
        actual: Sequence[Any],
        places: Sequence[OutputLayout],
        stats: Sequence[ErrorStats],
    ) -> None:
        self.stats.append(stats)
        self._of_series.append({})
        for series, variation in self._variations.items():
            real = places[series.output].real
            if series.column is None or real is None:
                variation.add(series.of(expected), real)
                self._of_series[-1][series] = _stats(series, expected, actual, stats)
        for index, decisions in self._decisions.items():
            wanted, got, axis = without_padding(expected[index], actual[index], self._axes[index], places[index].real)
            decisions.add(wanted, got, axis or 0)

    @functools.cached_property
    def _signals(self) -> dict[Series, list[float | None]]:
        """For each sample, the mean square around the mean that the samples share."""
        if len(self.stats) < FEWEST_SAMPLES:
            return {}
        found = {series: self._variations[series].signals() for series in self._of_series[0]}

        def has_offset(series: Series) -> bool:
            power = sum(stats[series].rms ** 2 for stats in self._of_series)
            return power > _OFFSET_POWER * sum(signal or 0 for signal in found[series])

        return {series: signals for series, signals in found.items() if series.column is None or has_offset(series)}

    @functools.cached_property
    def by_weakness(self) -> list[Weakest]:
        """Each series of each sample, the weakest first."""
        found = (
            Weakest(decibels(signal, self._of_series[sample][series].rms_error ** 2), sample, series)
            for series, signals in self._signals.items()
            for sample, signal in enumerate(signals)
            if signal
        )
        return sorted(found, key=lambda item: item.sqnr_db)

    def of_other(
        self, sample: int, expected: Sequence[Any], actual: Sequence[Any], stats: Sequence[ErrorStats]
    ) -> Iterator[float]:
        """The SQNR of each series, if that sample had given ``actual``."""
        for series, signals in self._signals.items():
            if signal := signals[sample]:
                yield decibels(signal, _stats(series, expected, actual, stats).rms_error ** 2)

    @functools.cached_property
    def clear_decisions(self) -> dict[int, ErrorStats]:
        """By output. Of integers and boxes it is not known which were near ties, so all of them count.

        The later places of a ranking are nearly always such, and the integers of a model that ranks are left out.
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
