"""Measure the parts of a float output whose errors the whole would hide: pieces, weak channels and masked elements."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from etx.verification.error_stats import HUGE, ErrorStats, as_real, masked_elements
from etx.verification.output_layout import OutputLayout

MASKED = "the values far above the rest"
# One range is far from another if it is this many times smaller.
_RANGE_GAP = 16
# With fewer elements than this, a part can be weak by chance.
_MIN_VALUES = 8
_MAX_VALUES = 1 << 18
# A few weak channels still matter if they come first or last and reach this value, like a score beside a box.
_MIN_SCORE = 0.01
# A value that is this small relative to the whole output is only rounding error.
_NEGLIGIBLE = 2.0**-17
# An output has collapsed if it has at most _FEW_VALUES distinct values where the model has at least _MANY_VALUES.
_FEW_VALUES, _MANY_VALUES = 8, 64
# An offset does not count as signal if it reaches _MIN_OFFSET and is _OFFSET_RATIO times the spread around it.
_MIN_OFFSET, _OFFSET_RATIO = 100, 32


@dataclass(frozen=True)
class Part:
    """The error statistics of one part of an output.

    ``is_hidden`` is true if the SQNR of the whole output says nothing about this part. If the part has collapsed to a
    few distinct values, ``values`` is their number.
    """

    name: str
    stats: ErrorStats
    is_hidden: bool
    values: int | None = None


@dataclass(frozen=True)
class _Sums:
    """The sums from which statistics are made. Each field has one number for each group of elements."""

    count: torch.Tensor
    nonzero: torch.Tensor
    total: torch.Tensor
    signal: torch.Tensor
    noise: torch.Tensor
    largest: torch.Tensor
    largest_error: torch.Tensor

    @classmethod
    def of(cls, wanted: torch.Tensor, error: torch.Tensor, counted: torch.Tensor, axis: int | None = None) -> _Sums:
        """Sum all elements as one group, or each position on ``axis`` as a group. Uncounted elements must be 0."""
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
    """This accumulates the parts of one output over many samples. ``channel_axes`` have the same size in all."""

    def __init__(self, channel_axes: list[int]) -> None:
        self._axes = channel_axes
        # The key is a part's name, or the axis for channels. The whole output has the empty name.
        self._sums: dict[str | int, _Sums] = {}
        self._values: dict[str, tuple[set[float], set[float]]] = defaultdict(lambda: (set(), set()))
        self._has_negatives = False

    def add_sample(self, expected: torch.Tensor, actual: torch.Tensor, layout: OutputLayout) -> Parts:
        """Add a sample, and return the parts of that sample alone."""
        alone = Parts(self._axes)
        # Removing the padding merges its axes into one. ``axes`` maps each channel axis to its new position.
        tensors, joined = [expected, actual, layout.pieces], 1
        if layout.real is not None:
            tensors, joined = [None if x is None else x[layout.real] for x in tensors], layout.real.dim()
        axes = {axis: axis - joined + 1 for axis in self._axes if layout.real is None or axis >= joined}
        wanted, got, pieces = _subsample(tensors, list(axes.values()))
        wanted, got = as_real(wanted), as_real(got)
        counted = wanted.abs() < HUGE
        if not counted.any():
            return alone
        # An error in the last bits of a large value is forgiven, so that it does not count against a small spread.
        error = (got - wanted).abs_().sub_(wanted.abs(), alpha=4 * torch.finfo(expected.dtype).eps)
        error = error.clamp_(min=0).nan_to_num_(math.inf, math.inf)
        if not counted.all():
            wanted, error = wanted.where(counted, 0), error.where(counted, 0)
        for name, members in _pieces(pieces):
            self._add(alone, name, *(item[members & counted] for item in (wanted, got, error)))
        for axis, place in axes.items():
            alone._sums[axis] = _Sums.of(wanted, error, counted, place)
        if (masked := masked_elements(wanted)) is not None:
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
                    seen.update(_distinct_values(values))

    def found(self) -> list[Part]:
        """Return the parts to judge. The whole is included, unnamed, only if it has collapsed or has an offset."""
        if "" not in self._sums:
            return []
        masks = self._sums.get(MASKED)
        whole = self._sums[""].stats()
        loudest = (whole + masks.stats()).rms if masks else whole.rms
        parts: list[Part] = []
        for key, sums in self._sums.items():
            if isinstance(key, int):
                parts += self._weak_channels(key, sums)
            elif (part := self._part(key, sums, loudest)) and (sums is masks or part.stats.elements >= _MIN_VALUES):
                parts.append(part)
        return [part if not part.name else _raise_to_rounding_level(part, whole) for part in parts]

    def _part(self, name: str, sums: _Sums, loudest: float) -> Part | None:
        stats, centred = sums.stats(), sums.stats(centred=True)
        in_model, in_program = map(len, self._values.get(name, ((), ())))
        if in_program <= _FEW_VALUES and in_model >= _MANY_VALUES and centred.rms > stats.rms * _NEGLIGIBLE:
            return Part(name, centred, True, in_program)
        if name != MASKED and stats.rms >= _MIN_OFFSET and _NEGLIGIBLE < centred.rms / stats.rms < 1 / _OFFSET_RATIO:
            return Part(name, centred, True)
        return Part(name, stats, stats.rms * _RANGE_GAP <= loudest) if name else None

    def _weak_channels(self, axis: int, sums: _Sums) -> Iterator[Part]:
        """Yield a part for the channels below each wide gap between the channels' ranges.

        Weak channels that do not matter are skipped: unlikely classes among probabilities, and a few nearly dead ones.
        """
        alive = (sums.nonzero * 2 > sums.count).nonzero()[:, 0]
        ranges, order = sums.largest[alive].sort()
        if len(alive) < 2 or (ranges[-1] <= 1 and not self._has_negatives):
            return
        gaps = ((ranges[1:] >= ranges[:-1] * _RANGE_GAP).nonzero()[:, 0] + 1).tolist()
        for start, end in itertools.pairwise([0, *gaps]):
            channels, size = alive[order[start:end]].sort().values, len(sums.count)
            first, last, stats = int(channels[0]), int(channels[-1]), sums.stats(channels)
            is_run = last - first + 1 == len(channels)
            is_at_an_end = is_run and (first == 0 or last == size - 1)
            is_meant = len(channels) * 8 >= size or (is_at_an_end and ranges[end - 1] >= _MIN_SCORE)
            if is_meant and stats.elements >= _MIN_VALUES:
                which = _span(first, last) if is_run else f"{first}, {int(channels[1])} and those like them"
                yield Part(f"channel{'s' * (len(channels) > 1)} {which} on axis {axis}", stats, True)


def _subsample(tensors: list[Any], channel_axes: list[int]) -> list[Any]:
    """Return every few rows of a large output, along an axis that has no channels.

    The output is kept whole if it has masked elements, or if its pieces change along that axis.
    """
    wanted, _, pieces = tensors
    others = [axis for axis in range(wanted.dim()) if axis not in channel_axes]
    if wanted.numel() <= _MAX_VALUES or not others or masked_elements(wanted.float()) is not None:
        return tensors
    axis = max(others, key=wanted.size)
    if pieces is not None and not torch.equal(pieces.select(axis, 0), pieces.select(axis, -1)):
        return tensors
    rows = torch.arange(0, wanted.size(axis), wanted.numel() // _MAX_VALUES + 1)
    return [None if x is None else x.index_select(axis, rows) for x in tensors]


def _raise_to_rounding_level(part: Part, whole: ErrorStats) -> Part:
    """Return ``part`` with its signal raised, if necessary, to the level of rounding in the whole output."""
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


def _distinct_values(values: torch.Tensor) -> list[float]:
    """Return all the distinct values, or enough of them to count as many."""
    distinct = values.flatten()[: _MANY_VALUES * 16].unique()
    return (distinct if len(distinct) >= _MANY_VALUES else values.unique())[:_MANY_VALUES].tolist()
