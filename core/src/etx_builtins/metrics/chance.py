"""Detect a float model that scores at chance. No program could then score much less, so any budget would hold."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from etx.errors import EtxError
from etx.registry.quiet import no_warnings
from etx_builtins.metrics.entries import Entry, computed
from etx_builtins.metrics.resolve import Metric

_SHUFFLES = 30
# At most about this many values of the float model's outputs are kept, and this many decisions of each sample.
_MOST_VALUES, _MOST_DECISIONS = 1_000_000, 64
# With at least this many labels, a score must beat chance by this many standard deviations of the shuffled scores.
_ENOUGH_LABELS, _DEVIATIONS = 30, 2.5
# Both are fractions of the way from chance to a perfect score. A gain below the first counts as chance, and a gain
# above the second as skill.
_LEAST_GAIN, _SURE_GAIN = 0.05, 0.5


class Chance:
    """A test of whether the float model beats chance, which is its score when the labels are shuffled."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self._random = metric, np.random.default_rng(0)
        self._kept: list[Entry] = []
        self._values, self._share = 0, 1.0

    def add(self, entry: Entry) -> None:
        """Keep a random subset of the samples. The subset is halved whenever it grows too large."""
        has_labels = entry.labels is not None and entry.labels is not entry.of_float
        if not has_labels or self._metric.spec.takes == "tokens" or self._random.random() >= self._share:
            return
        if self._metric.spec.takes == "classes":
            rows = torch.from_numpy(self._random.permutation(entry.size)[:_MOST_DECISIONS])
            entry = Entry(entry.of_float[rows], None, entry.labels[rows])
        self._kept.append(replace(entry, of_program=None))
        self._values += _count(entry.of_float)
        if self._values > _MOST_VALUES and len(self._kept) > 2 * _ENOUGH_LABELS:
            self._kept, self._share = self._kept[::2], self._share / 2
            self._values = sum(_count(kept.of_float) for kept in self._kept)

    def reason(self, of_float: float) -> str | None:
        """Return the reason why the float model's score shows no skill, or None if it shows some."""
        metric = self._metric
        with contextlib.suppress(EtxError), no_warnings():
            if self._kept and self._is_shifted():
                return "the float model is near or at chance, and far better with each label moved by one class"
            has_nothing = metric.is_from_0_to_1 and (of_float <= 0 if metric.higher_is_better else of_float >= 1)
            if self._kept and (has_nothing or self._is_at_chance()):
                return "the float model is at chance, and scores hardly better than with shuffled labels"
        return None

    def _is_shifted(self) -> bool:
        """Tell whether the labels seem to be off by one class.

        Neighbouring classes are often similar, so such labels still score better than chance.
        """
        if not (self._metric.spec.takes == "classes" and self._metric.spec.is_share and self._metric.higher_is_better):
            return False
        labels, classes = self._labels(), self._kept[0].of_float.shape[1]
        shifted = max(self._score_with((labels + step) % classes) for step in (-1, 1))
        return len(labels) >= _ENOUGH_LABELS and shifted > max(2 * self._score_with(labels), 0.5 / classes + 0.25)

    def _is_at_chance(self) -> bool:
        metric, labels = self._metric, self._labels()
        if len(labels) < 2:
            return False
        own, orders = self._score_with(labels), (self._random.permutation(len(labels)) for _ in range(_SHUFFLES))
        shuffled = [self._score_with(labels[o] if torch.is_tensor(labels) else [labels[n] for n in o]) for o in orders]
        chance, deviation = float(np.mean(shuffled)), float(np.std(shuffled))
        if not metric.is_from_0_to_1:
            is_blind = math.isclose(min(shuffled), max(shuffled), rel_tol=1e-6)  # A function may ignore its labels.
            return (
                not is_blind and len(labels) >= _ENOUGH_LABELS and metric.drop(own, chance) <= _DEVIATIONS * deviation
            )
        chance = min(chance, 1)
        gain, room = metric.drop(own, chance), 1 - chance if metric.higher_is_better else chance
        margin = _DEVIATIONS * deviation if len(labels) >= _ENOUGH_LABELS else 0
        return gain < _SURE_GAIN * room and gain <= max(margin, _LEAST_GAIN * room)

    def _labels(self) -> Any:
        """Return the kept labels: one for each decision if they are classes, and otherwise one for each sample."""
        found = [entry.labels for entry in self._kept]
        return torch.cat(found) if self._metric.spec.takes == "classes" else found

    def _score_with(self, labels: Any) -> float:
        if torch.is_tensor(labels):
            labels = labels.split([len(entry.labels) for entry in self._kept])
        entries = [replace(entry, labels=label) for entry, label in zip(self._kept, labels, strict=True)]
        return computed(self._metric, entries, "of_float")


def _count(outputs: Any) -> int:
    if isinstance(outputs, dict):
        return sum(map(_count, outputs.values()))
    return outputs.numel() if isinstance(outputs, torch.Tensor) else 100
