"""Implement sorting, searching and cumulative operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# This many doublings cover a dimension of any dynamic length that etx allows.
_MOST_DOUBLINGS = 25


def indices_along(x: Tensor, dim: int) -> Tensor:
    """Return the indices along ``dim``, shaped to broadcast against ``x``."""
    return torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def doublings(size: Any) -> int:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return next((n for n in range(_MOST_DOUBLINGS) if statically_known_true(size <= 1 << n)), _MOST_DOUBLINGS)


def shift(x: Tensor, dim: int, steps: int, fill: float) -> Tensor:
    return pad(x, [0, 0] * (x.dim() - 1 - dim % x.dim()) + [steps, 0], value=fill).narrow(dim, 0, x.shape[dim])


def sort(self: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Tensor, Tensor]:
    """Sort stably. ``topk`` leaves equal values in any order, so their indices are sorted again."""
    size = self.shape[dim]
    values, indices = (self.long() if self.dtype == torch.bool else self).topk(size, dim, descending)
    before = shift(values, dim, 1, 0)
    is_new = (values != before) & ~(values.isnan() & before.isnan()) if values.is_floating_point() else values != before
    starts = is_new.long().cumsum(dim) * size
    return values.to(self.dtype), (starts + indices).topk(size, dim, False).values - starts


def _nth(x: Tensor, index: Any, dim: int, keepdim: bool) -> list[Tensor]:
    found = [part.narrow(dim, index, 1) for part in sort(x, dim)]
    return found if keepdim else [part.squeeze(dim) for part in found]


def median(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return median(self.flatten(), 0)[0]
    values, indices = _nth(self, (self.shape[dim] - 1) // 2, dim, keepdim)
    if not self.is_floating_point():
        return values, indices
    has_nan, first = self.isnan().long().max(dim, keepdim)
    return values.masked_fill(has_nan > 0, math.nan), torch.where(has_nan > 0, first, indices)


def nanmedian(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return nanmedian(self.flatten(), 0)[0]
    middle = ((self == self).sum(dim, keepdim=True) - 1).clamp(min=0) // 2  # NaN is sorted last.
    found = [part.gather(dim, middle) for part in sort(self, dim)]
    return found if keepdim else [part.squeeze(dim) for part in found]


def _cumulative(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int, neutral: int | None = None) -> Tensor:
    """Compute a cumulative ``combine``. Each round combines every value with one twice as far back as before."""
    for steps in (1 << n for n in range(doublings(x.shape[dim]))):
        combined = combine(x, shift(x, dim, steps, neutral or 0))
        x = torch.where(indices_along(x, dim) >= steps, combined, x) if neutral is None else combined
    return x


def _cumulative_extreme(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the cumulative maximum or minimum, with its indices."""
    values = _cumulative(combine, x, dim)
    return values, _cumulative(torch.maximum, torch.where((x == values) | (x != x), indices_along(x, dim), 0), dim, 0)


def cumprod(self: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _cumulative(torch.mul, self.to(dtype or (self.dtype if self.is_floating_point() else torch.int64)), dim, 1)


def searchsorted(
    sorted_sequence: Tensor, self: Any, out_int32: bool, right: bool, side: str | None = None, sorter: Any = None
) -> Tensor:
    """Bisect at the same places as PyTorch, which then agrees even if the sequence is not sorted."""
    rows = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    values = self if isinstance(self, Tensor) else torch.full((), self)
    wanted, size = values.reshape(-1) if rows.dim() == 1 else values, rows.shape[-1]
    low = torch.zeros_like(wanted, dtype=torch.int64)
    high = low + size
    for _ in range(doublings(size + 1)):
        middle = (low + high) // 2
        there = rows.gather(-1, middle.clamp(max=size - 1))
        is_before = (there > wanted if right or side == "right" else there >= wanted) | (low == high)
        low, high = torch.where(is_before, low, middle + 1), torch.where(is_before, middle, high)
    return low.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("aten.sort.default", "aten.sort.stable"), sort),
    **dict.fromkeys(("aten.argsort.default", "aten.argsort.stable"), lambda **given: sort(**given)[1]),
    **dict.fromkeys(("aten.median.default", "aten.median.dim"), median),
    **dict.fromkeys(("aten.nanmedian.default", "aten.nanmedian.dim"), nanmedian),
    **dict.fromkeys(("aten.searchsorted.Tensor", "aten.searchsorted.Scalar"), searchsorted),
    "aten.msort.default": lambda self: sort(self, 0)[0],
    "aten.kthvalue.default": lambda self, k, dim, keepdim: _nth(self, k - 1, dim, keepdim),
    "aten.cumprod.default": cumprod,
    "aten.cummax.default": lambda self, dim: _cumulative_extreme(torch.maximum, self, dim),
    "aten.cummin.default": lambda self, dim: _cumulative_extreme(torch.minimum, self, dim),
    "aten.logcumsumexp.default": lambda self, dim: _cumulative(torch.logaddexp, self, dim),
    **dict.fromkeys(
        ("aten.bucketize.Tensor", "aten.bucketize.Scalar"),
        lambda self, boundaries, **rest: searchsorted(boundaries, self, **rest),
    ),
}
