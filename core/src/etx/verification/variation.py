"""Measure how an output varies between samples. Only that is signal, since a constant answer matches the rest."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from etx.verification.error_stats import HUGE, as_real, masked_elements

# A larger output is folded into this many numbers, which keeps the distances between samples to within a few percent.
_SKETCH = 1024
# A sample that is this many times as far from the median as is usual does not count towards the mean.
_OUTLIER_FACTOR = 8
# A variation of this fraction of the output's magnitude is only float32 rounding.
_NEGLIGIBLE = 2.0**-17


@dataclass(frozen=True)
class _Summary:
    """The summary of one sample. Its ``rows`` run along the dynamic or padded axes, and ``profile`` is their mean.

    ``scatter`` is the sum of squares around that mean, and ``power`` is the sum of squares around 0.
    """

    profile: torch.Tensor
    rows: int
    scatter: float
    power: float
    elements: int


class Variation:
    """This collects one reference output over many samples. In its ``shape``, a dynamic axis is not an int."""

    def __init__(self, shape: Sequence[object]) -> None:
        self._dynamic = {axis for axis, size in enumerate(shape) if not isinstance(size, int)}
        self._samples: list[_Summary | None] = []
        self._is_probability, self._rounding = True, _NEGLIGIBLE

    def add(self, expected: torch.Tensor, real: torch.Tensor | None) -> None:
        """Add one sample's output. ``real`` covers the first axes, and is false at padding."""
        pooled = self._dynamic
        if real is not None:
            expected, pooled = expected[real], {0} | {max(axis - real.dim() + 1, 0) for axis in pooled}
        if not expected.numel():
            self._samples.append(None)
            return
        self._rounding = max(self._rounding, 4 * torch.finfo(expected.dtype).eps)
        values = as_real(expected)
        if (masked := masked_elements(values)) is not None:
            values = values.masked_fill(masked, 0)
        low, high = map(float, values.aminmax())
        if not -HUGE < low <= high < HUGE:
            values = values.where(values.abs() < HUGE, 0)
        self._is_probability &= 0 <= low <= high <= 1
        mean = values.mean(sorted(pooled)) if pooled else values
        rows, power = values.numel() // mean.numel(), float(torch.linalg.vector_norm(values)) ** 2
        scatter = max(power - rows * float(mean.square().sum()), 0.0) if rows > 1 else 0.0
        self._samples.append(_Summary(_sketch(mean.flatten()), rows, scatter, power, expected.numel()))

    def signals(self) -> list[float | None]:
        """Return each sample's mean square distance from the common mean, or None if there is no variation.

        A sample that happens to lie at the mean is given the distance of the nearer ones among the others.
        """
        known = [sample for sample in self._samples if sample]
        if not known:
            return [None] * len(self._samples)
        centre = self._centre(torch.stack([sample.profile for sample in known]).unique(dim=0))

        def signal(sample: _Summary) -> float:
            around = sample.scatter + sample.rows * float((sample.profile - centre).square().sum())
            # Large samples move the mean, so a small sample's distance from it is capped at the sample's own power.
            return (around if self._is_probability else min(around, sample.power)) / sample.elements

        found = sorted({value for value in map(signal, known) if value})
        size = min(sample.power / sample.elements for sample in known)
        if not found or found[-1] <= size * self._rounding**2:
            return [None] * len(self._samples)
        # The fewer values an output has, the more of its samples lie near the mean by chance.
        elements = min(sample.elements for sample in known)
        least = found[len(found) // (2 if elements < 3 else 4 if elements < 8 else 8)]
        least = max(least, size * self._rounding**2)
        return [max(signal(sample), least) if sample else None for sample in self._samples]

    def _centre(self, profiles: torch.Tensor) -> torch.Tensor:
        """Return the mean profile without outliers. Probabilities keep theirs, as a rare class is not an outlier."""
        distances = torch.linalg.vector_norm(profiles - profiles.median(0).values, dim=1)
        is_usual = distances <= _OUTLIER_FACTOR * distances.quantile(0.5)
        return (profiles if self._is_probability else profiles[is_usual]).mean(0)


def _sketch(values: torch.Tensor) -> torch.Tensor:
    """Return a count sketch: sums of the values with random signs, which are the same for every sample."""
    if len(values) <= _SKETCH:
        return values
    padded = torch.nn.functional.pad(values, (0, -len(values) % _SKETCH))
    return padded.mul_(_signs(len(padded))).view(-1, _SKETCH).sum(0)


@functools.lru_cache(maxsize=4)
def _signs(count: int) -> torch.Tensor:
    return torch.randint(0, 2, (count,), generator=torch.Generator().manual_seed(0), dtype=torch.int8).mul_(2).sub_(1)
