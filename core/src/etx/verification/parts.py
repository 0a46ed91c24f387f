"""The parts of one float output, whose errors the whole would hide: its pieces, weak channels and masked places."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from etx.verification.error_stats import HUGE, ErrorStats, as_real, masked_places
from etx.verification.output_layout import OutputLayout

MASKED = "the values far above the rest"
# One range is far from another if it is this many times smaller.
_FAR = 16
# On fewer values than this, a part can be weak by chance.
_FEWEST_VALUES = 8
_MOST_VALUES = 1 << 18
# A few weak channels are meant if they come first or last, and reach this, as a score beside boxes does.
_LEAST_SCORE = 0.01
# Beside the whole, what is this small is rounding.
_NEGLIGIBLE = 2.0**-17
# A collapsed output has no more values than the first, where the model has at least the second.
_FEW_VALUES, _MANY_VALUES = 8, 64
# An offset is no signal if it is at least the first, and the second times the spread of the values around it.
_LEAST_OFFSET, _OFFSET_RATIO = 100, 32


@dataclass(frozen=True)
class Part:
    """``is_hidden``: the SQNR of the whole says nothing of it. ``values`` is set if it has collapsed to that many."""

    name: str
    stats: ErrorStats
    is_hidden: bool
    values: int | None = None


@dataclass(frozen=True)
class _Sums:
    """Each field has one number for each group of places."""

    count: torch.Tensor
    nonzero: torch.Tensor
    total: torch.Tensor
    signal: torch.Tensor
    noise: torch.Tensor
    largest: torch.Tensor
    largest_error: torch.Tensor

    @classmethod
    def of(cls, wanted: torch.Tensor, error: torch.Tensor, counted: torch.Tensor, axis: int | None = None) -> _Sums:
        """One group, or one for each position on ``axis``. The values are 0 where they do not count."""
        if axis is None or wanted.dim() == 1:
            wanted, error, counted = (
                item.reshape(-1, 1) if axis is None else item[None] for item in (wanted, error, counted)
            )
            axis = 1
        others = [other for other in range(wanted.dim()) if other != axis]
        summed = (counted, wanted != 0, wanted, wanted.square(), error.square())
        return cls(*[item.sum(others) for item in summed] + [item.amax(others) for item in (wanted.abs(), error)])

    def __add__(self, other: _Sums) -> _Sums:
        pairs = zip(vars(self).items(), vars(other).values(), strict=True)
        return _Sums(*(a.maximum(b) if name.startswith("largest") else a + b for (name, a), b in pairs))

    def stats(self, groups: torch.Tensor | slice = slice(None), centred: bool = False) -> ErrorStats:
        count, total, signal = (float(item[groups].sum()) for item in (self.count, self.total, self.signal))
        signal -= total**2 / count if centred and count else 0
        noise, largest = float(self.noise[groups].sum()), float(self.largest_error[groups].max())
        return ErrorStats(max(signal, 0.0), noise, int(count), largest)


class Parts:
    """Gathers one output over any number of samples. ``channel_axes`` are those whose size is the same in all."""

    def __init__(self, channel_axes: list[int]) -> None:
        self._axes = channel_axes
        # By name, or for channels by axis. The whole has the empty name.
        self._sums: dict[str | int, _Sums] = {}
        self._values: dict[str, tuple[set[float], set[float]]] = defaultdict(lambda: (set(), set()))
        self._has_negatives = False

    def of_sample(self, expected: torch.Tensor, actual: torch.Tensor, places: OutputLayout) -> Parts:
        """Add a sample, and return the parts of that sample alone."""
        alone = Parts(self._axes)
        # Without the padding, whose axes become one. ``axes`` has where each channel axis then lies.
        tensors, joined = [expected, actual, places.pieces], 1
        if places.real is not None:
            tensors, joined = [None if x is None else x[places.real] for x in tensors], places.real.dim()
        axes = {axis: axis - joined + 1 for axis in self._axes if places.real is None or axis >= joined}
        wanted, got, pieces = _thinned(tensors, list(axes.values()))
        wanted, got = as_real(wanted), as_real(got)
        counted = wanted.abs() < HUGE
        if not counted.any():
            return alone
        # The last bits of a large value are no error in a small difference from it.
        error = (got - wanted).abs_().sub_(wanted.abs(), alpha=4 * torch.finfo(expected.dtype).eps)
        error = error.clamp_(min=0).nan_to_num_(math.inf, math.inf)
        if not counted.all():
            wanted, error = wanted.where(counted, 0), error.where(counted, 0)
        for name, members in _pieces(pieces):
            self._add(alone, name, *(item[members & counted] for item in (wanted, got, error)))
        for axis, place in axes.items():
            alone._sums[axis] = _Sums.of(wanted, error, counted, place)
        if (masked := masked_places(wanted)) is not None:
            self._add(alone, MASKED, wanted[masked], got[masked], error[masked])
            counted = counted & ~masked
        self._add(alone, "", *(item if counted.all() else item[counted] for item in (wanted, got, error)))
        alone._has_negatives = bool(wanted.min() < 0)
        self._has_negatives |= alone._has_negatives
        for key, sums in alone._sums.items():
            self._sums[key] = self._sums[key] + sums if key in self._sums else sums
        return alone

    def _add(self, alone: Parts, name: str, wanted: torch.Tensor, got: torch.Tensor, error: torch.Tensor) -> None:
        if wanted.numel():
            alone._sums[name] = _Sums.of(wanted, error, torch.ones((), dtype=torch.bool).expand(wanted.shape))
            if len(self._values[name][1]) <= _FEW_VALUES:
                for seen, values in zip(self._values[name], (wanted, got), strict=True):
                    seen.update(_some_values(values))

    def found(self) -> list[Part]:
        """The whole is among them only if it has collapsed or has an offset, and then with no name."""
        if "" not in self._sums:
            return []
        masks = self._sums.get(MASKED)
        whole = self._sums[""].stats()
        loudest = (whole + masks.stats()).rms if masks else whole.rms
        parts: list[Part] = []
        for key, sums in self._sums.items():
            if isinstance(key, int):
                parts += self._weak_channels(key, sums)
            elif (part := self._part(key, sums, loudest)) and (sums is masks or part.stats.elements >= _FEWEST_VALUES):
                parts.append(part)
        return [part if not part.name else _above_rounding(part, whole) for part in parts]

    def _part(self, name: str, sums: _Sums, loudest: float) -> Part | None:
        stats, centred = sums.stats(), sums.stats(centred=True)
        in_model, in_program = map(len, self._values.get(name, ((), ())))
        if in_program <= _FEW_VALUES and in_model >= _MANY_VALUES and centred.rms > stats.rms * _NEGLIGIBLE:
            return Part(name, centred, True, in_program)
        if name != MASKED and stats.rms >= _LEAST_OFFSET and _NEGLIGIBLE < centred.rms / stats.rms < 1 / _OFFSET_RATIO:
            return Part(name, centred, True)
        return Part(name, stats, stats.rms * _FAR <= loudest) if name else None

    def _weak_channels(self, axis: int, sums: _Sums) -> Iterator[Part]:
        """Those below each wide gap between the channels' ranges.

        Unlikely classes among probabilities, and a few channels that are nearly dead, are weak and mean nothing.
        """
        alive = (sums.nonzero * 2 > sums.count).nonzero()[:, 0]
        ranges, order = sums.largest[alive].sort()
        if len(alive) < 2 or (ranges[-1] <= 1 and not self._has_negatives):
            return
        gaps = ((ranges[1:] >= ranges[:-1] * _FAR).nonzero()[:, 0] + 1).tolist()
        for start, end in itertools.pairwise([0, *gaps]):
            channels, size = alive[order[start:end]].sort().values, len(sums.count)
            first, last, stats = int(channels[0]), int(channels[-1]), sums.stats(channels)
            is_run = last - first + 1 == len(channels)
            is_at_an_end = is_run and (first == 0 or last == size - 1)
            is_meant = len(channels) * 8 >= size or (is_at_an_end and ranges[end - 1] >= _LEAST_SCORE)
            if is_meant and stats.elements >= _FEWEST_VALUES:
                which = _span(first, last) if is_run else f"{first}, {int(channels[1])} and those like them"
                yield Part(f"channel{'s' * (len(channels) > 1)} {which} on axis {axis}", stats, True)


def _thinned(tensors: list[Any], channel_axes: list[int]) -> list[Any]:
    """Of a large output, every few rows are enough: those of an axis that has no channels, pieces or masked places."""
    wanted, _, pieces = tensors
    others = [axis for axis in range(wanted.dim()) if axis not in channel_axes]
    if wanted.numel() <= _MOST_VALUES or not others or masked_places(wanted.float()) is not None:
        return tensors
    axis = max(others, key=wanted.size)
    if pieces is not None and not torch.equal(pieces.select(axis, 0), pieces.select(axis, -1)):
        return tensors
    rows = torch.arange(0, wanted.size(axis), wanted.numel() // _MOST_VALUES + 1)
    return [None if x is None else x.index_select(axis, rows) for x in tensors]


def _above_rounding(part: Part, whole: ErrorStats) -> Part:
    least = (whole.rms * _NEGLIGIBLE) ** 2 * part.stats.elements
    if part.stats.signal >= least:
        return part
    # A part that is zero throughout, such as padding, is held to the scale of the whole.
    signal = least if part.stats.signal else whole.rms**2 * part.stats.elements
    return Part(part.name, part.stats + ErrorStats(signal - part.stats.signal), part.is_hidden, part.values)


def _pieces(numbers: torch.Tensor | None) -> Iterator[tuple[str, torch.Tensor]]:
    present = [] if numbers is None else numbers.flatten().bincount().nonzero()[:, 0].tolist()
    for number in present if len(present) > 1 else ():
        yield f"piece {number}", numbers == number


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first} to {last}"


def _some_values(values: torch.Tensor) -> list[float]:
    """All that differ, or enough to count as many."""
    distinct = values.flatten()[: _MANY_VALUES * 16].unique()
    return (distinct if len(distinct) >= _MANY_VALUES else values.unique())[:_MANY_VALUES].tolist()
