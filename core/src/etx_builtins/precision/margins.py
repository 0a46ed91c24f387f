"""Measure how far each sample's outputs are above the default floors, as one number for comparing two graphs."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from etx.data.samples import Sample
from etx.job.method import Method
from etx.job.request import Floors
from etx.sqnr import decibels
from etx.verification.each_sample import FEWEST_SAMPLES
from etx.verification.error_stats import compare
from etx.verification.floors import QUANTIZED_FLOOR_DB
from etx.verification.measure import ErrorTotals, class_axes
from etx_builtins.generation import generates
from etx_builtins.generation.divergence import kl_divergence
from etx_builtins.generation.sequences import DEFAULT_MAX_KL

Outputs = Sequence[torch.Tensor]
# If the differences between logits have this SQNR, the top-1 agreement is about what its floor requires.
_LOGITS_DB = 13.0


class FloorMargins:
    """The margins of outputs above the default floors. ``expected`` holds the float outputs for each of ``samples``."""

    def __init__(self, method: Method, samples: Sequence[Sample], expected: Sequence[Outputs], floors: Floors) -> None:
        self._method, self._samples, self._expected, self._floors = method, samples, expected, floors
        totals = ErrorTotals(method, floors, tracks_samples=True)
        for sample, outputs in zip(samples, expected, strict=True):
            totals.add(sample, outputs, outputs)
        self._each = totals.each

    def of(self, numbers: Sequence[int], actual: Sequence[Outputs]) -> list[float]:
        """Return the margin in decibels of each sample in ``numbers``, given its ``actual`` outputs."""
        pairs = list(zip(numbers, actual, strict=True))
        if generates(self._method):  # The KL budget applies to the mean over the samples.
            total = sum(kl_divergence(self._expected[number][0], outputs[0]) for number, outputs in pairs)
            return [decibels(DEFAULT_MAX_KL * len(pairs), total)] * len(pairs)
        return [self._margin_of_sample(number, outputs) for number, outputs in pairs]

    def _margin_of_sample(self, number: int, actual: Outputs) -> float:
        expected = self._expected[number]
        stats, lowest = ErrorTotals(self._method, self._floors).add(self._samples[number], expected, actual)
        around_mean = list(self._each.sqnrs_with_outputs(number, expected, actual, stats))
        # The SQNR of a single sample says little about a small output, which may be near 0 by chance.
        is_small = bool(around_mean) and all(0 < item.elements < FEWEST_SAMPLES for item in stats)
        found = [value - QUANTIZED_FLOOR_DB for value in (*around_mean, *([] if is_small else [lowest]))]
        for axis, wanted, got in zip(class_axes(self._method, self._floors), expected, actual, strict=True):
            if axis is not None and wanted.shape == got.shape and wanted.size(axis) > 2 and wanted.isfinite().all():
                centred = (values - values.mean(axis, keepdim=True) for values in (wanted, got))
                found.append(compare(*centred).sqnr_db - _LOGITS_DB)  # type: ignore[arg-type]
        return min(found)
