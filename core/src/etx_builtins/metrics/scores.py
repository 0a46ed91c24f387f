"""This module computes each metric's figures over the samples, and their confidence intervals."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from etx.errors import EtxError, UsageError
from etx.registry.quiet import no_warnings
from etx_builtins.metrics.chance import Chance
from etx_builtins.metrics.entries import Entry, computed
from etx_builtins.metrics.resolve import Metric

_RESAMPLES = 500
# With fewer, samples that are drawn again say little about those that were never seen.
_FEWEST_SAMPLES = 30

# The float model's figure and the program's, on the samples of these numbers.
_Measure = Callable[[Sequence[int]], tuple[float, float]]


class Scores:
    def __init__(self, metrics: Sequence[Metric]) -> None:
        self.metrics = metrics
        self.classes_seen: set[int] = set()
        self._entries: dict[str, list[Entry]] = {metric.name: [] for metric in metrics}
        self.chance = {metric.name: Chance(metric) for metric in metrics}

    def record(self, metric: Metric, entry: Entry) -> None:
        """Add one sample. If the metric is a mean, only the sample's figures are kept, so that memory does not grow."""
        if entry.size:
            self.chance[metric.name].add(entry)
            kept = Entry(*_computed(metric, [entry]), None, entry.size) if metric.spec.is_mean else entry
            self._entries[metric.name].append(kept)

    def figures(self) -> dict[str, dict[str, Any]]:
        return {metric.name: self._figures(metric) for metric in self.metrics}

    def with_intervals(self) -> dict[str, dict[str, Any]]:
        """Return the figures with their intervals, as the manifest's ``metrics`` has them."""
        figures = self.figures()
        return {metric.name: self._with_intervals(metric, figures[metric.name]) for metric in self.metrics}

    def _measure(self, metric: Metric) -> _Measure:
        entries = self._entries[metric.name]
        if not metric.spec.is_mean:
            return lambda chosen: _computed(metric, [entries[index] for index in chosen])
        values = np.array([(entry.of_float, entry.of_program) for entry in entries])
        sizes = np.array([entry.size for entry in entries])
        return lambda chosen: tuple(np.average(values[chosen], 0, sizes[chosen]).tolist())

    def _figures(self, metric: Metric) -> dict[str, Any]:
        if not (count := len(self._entries[metric.name])):
            raise UsageError(
                f"No sample has anything to measure {metric.name} on.", "Give longer samples.", code="bad-samples"
            )
        of_float, of_program = self._measure(metric)(range(count))
        if not math.isfinite(of_float):
            raise UsageError(
                f"The metric {metric.name} is {of_float} for the float model.",
                "Check the labels, and the metric.",
                code="bad-metric",
            )
        drop = metric.drop(of_float, of_program) if math.isfinite(of_program) else math.inf
        return {"float": of_float, "program": of_program, "drop": drop, "max_drop": metric.max_drop, "samples": count}

    def _with_intervals(self, metric: Metric, figures: dict[str, Any]) -> dict[str, Any]:
        keys, count = {"float_interval": "float", "interval": "program", "drop_interval": "drop"}, figures["samples"]
        found: dict[str, Any] = dict.fromkeys(keys)
        if (drawn := _resampled(metric, self._measure(metric), count)) is not None:
            # What happens to fewer than 3 in n may not have happened to any of these n.
            least = 3 / sum(entry.size for entry in self._entries[metric.name]) if metric.spec.is_share else 0
            for (key, name), (low, high) in zip(keys.items(), np.percentile(drawn, [2.5, 97.5], 0).T, strict=True):
                low, high = min(low, figures[name] - least), max(high, figures[name] + least)
                if metric.spec.is_share and name != "drop":
                    low, high = max(low, 0), min(high, 1) if metric.higher_is_better else high
                found[key] = [float(low), float(high)]
        is_enough = count >= _FEWEST_SAMPLES and (drawn is None or metric.allows(found["drop_interval"][1]))
        return figures | found | {"higher_is_better": metric.higher_is_better, "enough_samples": is_enough}


def _resampled(metric: Metric, measure: _Measure, count: int) -> np.ndarray | None:
    """Draw a paired bootstrap. A draw on which the metric is undefined, such as one of a single class, is left out."""
    generator, drawn = np.random.default_rng(0), []
    for _ in range(_RESAMPLES if count > 1 else 0):
        with contextlib.suppress(EtxError), no_warnings():
            pair = measure(generator.integers(count, size=count).tolist())
            drawn += [(*pair, metric.drop(*pair))] if all(map(math.isfinite, pair)) else []
    return np.array(drawn) if 2 * len(drawn) >= _RESAMPLES else None


def _computed(metric: Metric, entries: Sequence[Entry]) -> tuple[float, float]:
    return computed(metric, entries, "of_float"), computed(metric, entries, "of_program")
