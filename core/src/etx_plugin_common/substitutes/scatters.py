"""Implement the scatters that reduce, with ``scatter_add`` and with ``scatter``, in which the last write wins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from etx_plugin_common.substitutes.ordering import doublings, shift, sort


def _last_wins(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> Tensor:
    """Scatter the reduction of each group of ``source``, by making that the group's last write."""
    if reduce != "prod":
        source, order = source.topk(source.shape[dim], dim, largest=reduce == "amin")
        return x.scatter(dim, index.gather(dim, order), source)
    index, order = sort(index, dim)
    source = source.gather(dim, order)
    for steps in (1 << n for n in range(doublings(index.shape[dim]))):
        source = torch.where(shift(index, dim, steps, -1) == index, source * shift(source, dim, steps, 1), source)
    return x.scatter(dim, index, source)


def scatter_reduce(self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool) -> Tensor:
    if self.dtype == torch.bool:
        return scatter_reduce(self.long(), dim, index, src.long(), reduce, include_self) != 0
    index, src = index.long(), src[tuple(map(slice, index.shape))] if src.shape != index.shape else src
    if reduce in ("sum", "mean"):
        total = (self if include_self else self.scatter(dim, index, 0)).scatter_add(dim, index, src)
        if reduce == "sum":
            return total
        count = torch.full_like(self, int(include_self)).scatter_add(dim, index, torch.ones_like(src)).clamp(min=1)
        return total / count if self.is_floating_point() else total.div(count, rounding_mode="floor")
    if not include_self:
        return _last_wins(self, dim, index, src, reduce)
    if reduce == "prod":
        return self * _last_wins(torch.ones_like(self), dim, index, src, reduce)
    return (torch.maximum if reduce == "amax" else torch.minimum)(self, _last_wins(self, dim, index, src, reduce))


def _index_reduce(self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    index = index.reshape(-1, *[1] * (self.dim() - 1 - dim % self.dim())).expand_as(source)
    return scatter_reduce(self, dim, index, source, reduce, include_self)


def _scatter(self: Tensor, dim: int, index: Tensor, reduce: str, src: Tensor | None = None, value: Any = 0) -> Tensor:
    source = self.new_full(index.shape, value) if src is None else src
    return scatter_reduce(self, dim, index, source, {"add": "sum", "multiply": "prod"}[reduce], True)


def _put(self: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return self.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).reshape(self.shape)


def _as_strided_scatter(self: Tensor, src: Tensor, size: Any, stride: Any, storage_offset: Any) -> Any:
    if not self.is_contiguous():
        return None
    places = torch.full((), storage_offset or 0)
    for length, step in zip(size, stride, strict=True):
        places = places[..., None] + torch.arange(length) * step
    return _put(self, places, src.to(self.dtype), False)


def _diagonal_scatter(self: Tensor, src: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    places = torch.arange(self.numel()).reshape(self.shape).diagonal(offset, dim1, dim2)
    return _put(self, places, src.to(self.dtype), False)


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "aten.scatter_reduce.two": scatter_reduce,
    "aten.index_reduce.default": _index_reduce,
    **dict.fromkeys(("aten.scatter.reduce", "aten.scatter.value_reduce"), _scatter),
    "aten.put.default": _put,
    "aten.take.default": lambda self, index: self.reshape(-1)[index.reshape(-1)].reshape(index.shape),
    "aten.as_strided_scatter.default": _as_strided_scatter,
    "aten.diagonal_scatter.default": _diagonal_scatter,
}
