"""Implement indexing with slices and with ``index_select``, which copies whole rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Up to this many stretches of consecutive places are slices. A row of fewer elements than this is slow to look up.
_MOST_STRETCHES, _NARROW = 6, 8


def flat_places(indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Return the places that the indices name, once the indexed axes are one."""
    places: Any = None
    for index, size in zip(indices, sizes, strict=True):
        index = torch.where(index < 0, index + size, index).long()
        places = index if places is None else _place(places, size, index)
    return places


def _place(outer: Tensor, size: int, index: Tensor) -> Tensor:
    """An index outside its axis gives a place that the lookup refuses. It would otherwise name another row's value."""
    return torch.where(index == index.clamp(0, size - 1), outer * size + index, -1)


def _stretches(places: np.ndarray) -> list[np.ndarray]:
    breaks = np.flatnonzero(np.diff(places) != 1) + 1
    return np.split(places, breaks) if len(breaks) < _MOST_STRETCHES else []


def _is_narrow(sizes: Sequence[int], axis: int) -> bool:
    axis %= len(sizes)
    return math.prod(sizes[axis + 1 :]) < _NARROW <= math.prod(sizes[:axis])


def has_better_form(sizes: Sequence[int], axis: int, places: np.ndarray) -> bool:
    is_inside = places.min() >= 0 and places.max() < sizes[axis]
    return bool(is_inside and (_stretches(places) or _is_narrow(sizes, axis)))


def take(x: Tensor, axis: int, places: np.ndarray | Tensor) -> Tensor:
    """Implement ``index_select``. Known places are an array."""
    if isinstance(places, np.ndarray):
        if found := [x.narrow(axis, int(stretch[0]), len(stretch)) for stretch in _stretches(places)]:
            return torch.cat(found, axis) if found[1:] else found[0].clone(memory_format=torch.contiguous_format)
        places = torch.from_numpy(places.astype(np.int64))
    if _is_narrow(x.shape, axis):
        return x.movedim(axis, 0).index_select(0, places).movedim(0, axis).contiguous()
    return x.index_select(axis, places)


def index(known: np.ndarray | None, axes: Sequence[int], sizes: Sequence[int], x: Tensor, *indices: Tensor) -> Tensor:
    """Index the ``axes`` of ``x``, for a result of these ``sizes``. Axes that are not neighbours go first."""
    # An NPU looks rows up by 32-bit integers.
    places = flat_places(indices, [x.shape[axis] for axis in axes]).reshape(-1).int() if known is None else known
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    if axes[1:]:
        x = x.movedim(tuple(axes), tuple(range(first, first + len(axes)))).flatten(first, first + len(axes) - 1)
    result = take(x, first, places)
    return result if result.shape == tuple(sizes) else result.reshape(sizes)


def gather_rows(axis: int, sizes: Sequence[int], x: Tensor, rows: Tensor) -> Tensor:
    """Implement ``gather`` with an index that is the same along all axes after ``axis``."""
    outer = math.prod(sizes[:axis])
    places = _place(torch.arange(outer)[:, None], x.shape[axis], rows.reshape(outer, -1)) if outer > 1 else rows
    return x.reshape(outer * x.shape[axis], -1).index_select(0, places.reshape(-1)).reshape(sizes)


def assign(axis: int, start: int, sizes: Sequence[int], x: Tensor, new: Tensor) -> Tensor:
    """Return ``x`` with ``new``, broadcast to ``sizes``, from ``start`` on. With one axis less, it is one slice."""
    new = new if new.dtype == x.dtype else new.to(x.dtype)
    new = new if new.shape == tuple(sizes) else new.expand(sizes)
    new = new if len(sizes) == x.dim() else new.unsqueeze(axis)
    end = start + new.shape[axis]
    before = [x.narrow(axis, 0, start)] if start else []
    after = [x.narrow(axis, end, x.shape[axis] - end)] if end < x.shape[axis] else []
    return (
        torch.cat([*before, new, *after], axis) if before or after else new.clone(memory_format=torch.contiguous_format)
    )


@dataclass(frozen=True)
class Groups:
    """Row ``places[n]`` of a source goes to row ``targets[n]`` of a result that has ``count`` rows."""

    targets: np.ndarray
    places: np.ndarray
    count: int

    def reduce(self, axis: int, kind: str, includes_old: bool, is_zero: bool, old: Tensor, source: Tensor) -> Tensor:
        """Look up the rows of all groups of about one size at once, and reduce them along one more axis."""
        old, source, is_sum = old.movedim(axis, 0), source.movedim(axis, 0), kind in ("sum", "mean")
        sizes, members = (
            np.bincount(self.targets, minlength=self.count),
            self.places[self.targets.argsort(kind="stable")],
        )
        starts, widths = sizes.cumsum() - sizes, np.array([_rounded_up(size) for size in sizes])
        rows = _with_zeros(source) if is_sum else source
        parts, order = [], []
        for width in np.unique(widths[widths > 0]).tolist():
            order.append(own := np.flatnonzero(widths == width))
            steps = np.arange(width)[:, None]
            table = members[starts[own] + np.minimum(steps, sizes[own] - 1)]
            table = np.where(steps < sizes[own], table, len(source)) if is_sum else table
            found = take(rows, 0, table.reshape(-1)).unflatten(0, table.shape)
            parts.append(found[0] if width == 1 else found.sum(0) if is_sum else getattr(found, kind)(0))
        if len(empty := np.flatnonzero(sizes == 0)):
            is_neutral = is_zero or (is_sum and includes_old)
            parts.append(old.new_zeros(len(empty), *old.shape[1:]) if is_neutral else take(old, 0, empty))
        result = take(torch.cat(parts) if parts[1:] else parts[0], 0, np.concatenate([*order, empty]).argsort())
        if includes_old and not (is_zero and is_sum):
            result = result + old if is_sum else (torch.maximum if kind == "amax" else torch.minimum)(result, old)
        if kind == "mean":
            divisors = np.maximum(sizes + includes_old, 1).astype(np.float32).reshape(-1, *[1] * (old.dim() - 1))
            result = result / torch.from_numpy(divisors)
        return result.movedim(0, axis).contiguous()


def _with_zeros(rows: Tensor) -> Tensor:
    return torch.constant_pad_nd(rows, [0, 0] * (rows.dim() - 1) + [0, 1])


def _rounded_up(size: int) -> int:
    """Return the next of 1, 2, 3, 4, 6, 8, 12 and so on."""
    step = 1 << max(int(size).bit_length() - 2, 0)
    return -(-int(size) // step) * step
