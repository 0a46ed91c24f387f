"""Implement the operators that count values or find the distinct ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from etx_plugin_common.substitutes.ordering import indices_along, searchsorted, shift, sort


def _runs(x: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first slice of each run of equal slices, the run of each slice, and the length of each run."""
    count, rows = x.shape[dim], x.movedim(dim, 0).reshape(x.shape[dim], -1)
    is_new = (rows != shift(rows, 0, 1, 0)).any(1) | (torch.arange(count) == 0)
    starts = is_new.nonzero().reshape(-1)
    return x.index_select(dim, starts), is_new.long().cumsum(0) - 1, pad(starts, (0, 1), value=count)[1:] - starts


def _unique_consecutive(self: Tensor, dim: int | None = None, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
    values, runs, counts = _runs(self.reshape(-1), 0) if dim is None else _runs(self, dim)
    return values, runs.reshape(self.shape) if dim is None else runs, counts


def _unique(self: Tensor, dim: int | None = None, **_: Any) -> Any:
    x, axis = (self.reshape(-1), 0) if dim is None else (self, dim)
    rows, order = x.movedim(axis, 0).reshape(x.shape[axis], -1), torch.arange(x.shape[axis])
    if not isinstance(rows.shape[1], int):
        return None
    for column in reversed(range(rows.shape[1])):  # Stable sorts, from the last column, order whole rows.
        order = order.index_select(0, sort(rows[:, column].index_select(0, order), 0)[1])
    values, runs, counts = _runs(x.index_select(axis, order), axis)
    inverse = torch.zeros_like(runs).scatter(0, order, runs)
    return values, inverse.reshape(self.shape) if dim is None else inverse, counts


def _mode(self: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """Return the smallest of the most frequent values, with the index of its last occurrence."""
    values, indices = sort(self, dim)
    places = indices_along(self, dim)
    is_new = (values != shift(values, dim, 1, 0)) | (places == 0)
    last = (places - torch.where(is_new, places, 0).cummax(dim).values).argmax(dim, keepdim=True)
    found = [part.gather(dim, last) for part in (values, indices)]
    return found if keepdim else [part.squeeze(dim) for part in found]


def _bincount(self: Tensor, weights: Tensor | None, minlength: Any) -> Tensor:
    size: Any = (self.max() + 1).clamp(min=minlength).long().item()
    torch.ops.aten.sym_constrain_range(size, min=0)
    ones = torch.ones_like(self, dtype=torch.int64)
    weights = ones if weights is None else weights if weights.dtype == torch.float32 else weights.double()
    return weights.new_zeros(size).scatter_add(0, self.long(), weights)


def histc(self: Tensor, bins: int, min: float, max: float) -> Tensor:
    x = self.reshape(-1)
    low, high = (
        (min, max) if min != max else (x.min() - (x.min() == x.max()).float(), x.max() + (x.min() == x.max()).float())
    )
    is_inside = (x >= low) & (x <= high)
    places = torch.where(is_inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).scatter_add(0, places, is_inside.to(x.dtype))


def _edges(x: Tensor, bins: Any, ends: Sequence[float] | None) -> Tensor:
    if isinstance(bins, Tensor):
        return bins
    low, high = (x.new_full((), end) for end in ends) if ends else (x.min(), x.max())
    low, high = low - (low == high) * 0.5, high + (low == high) * 0.5
    steps, width = torch.arange(bins + 1, dtype=x.dtype), (high - low) / bins
    return torch.where(steps < (bins + 1) // 2, low + steps * width, high - (bins - steps) * width)


def _histogramdd(
    self: Tensor, bins: Any, range: Any, weight: Tensor | None, density: bool
) -> tuple[Tensor, list[Tensor]]:
    columns = self.reshape(-1, self.shape[-1]).unbind(1)
    bins = [bins] * len(columns) if isinstance(bins, int) else bins
    edges = [_edges(x, bins[n], range and range[2 * n : 2 * n + 2]) for n, x in enumerate(columns)]
    weights = torch.ones_like(columns[0]) if weight is None else weight.reshape(-1)
    places, volumes = torch.zeros((), dtype=torch.int64), self.new_ones(())
    for x, own in zip(columns, edges, strict=True):
        weights = torch.where((x >= own[0]) & (x <= own[-1]), weights, 0)
        count = own.shape[0] - 1
        places = places * count + (searchsorted(own, x, False, True) - 1).clamp(0, count - 1)
        volumes = volumes[..., None] * own.diff()
    counts = self.new_zeros(math.prod(volumes.shape)).scatter_add(0, places, weights).reshape(volumes.shape)
    return counts / counts.sum() / volumes if density else counts, edges


def _histogram(self: Tensor, bins: Any, range: Any = None, **rest: Any) -> tuple[Tensor, Tensor]:
    counts, (edges,) = _histogramdd(self.reshape(-1, 1), [bins], range, **rest)
    return counts, edges


def nonzero_static(self: Tensor, size: int, fill_value: int) -> Tensor:
    return pad(self.nonzero(), (0, 0, 0, size), value=fill_value)[:size]


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("aten._unique2.default", "aten.unique_dim.default"), _unique),
    "aten.unique_consecutive.default": _unique_consecutive,
    "aten.mode.default": _mode,
    "aten.bincount.default": _bincount,
    "aten.histc.default": histc,
    **dict.fromkeys(("aten.histogram.bin_ct", "aten.histogram.bins_tensor"), _histogram),
    **{f"aten.histogramdd.{overload}": _histogramdd for overload in ("default", "int_bins", "TensorList_bins")},
    "aten.nonzero_static.default": nonzero_static,
}
