"""Implement the operators that read an image between its pixels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
# The places along one axis that a point reads, each with its weight.
Taps = list[tuple[Tensor, Tensor]]


def linear_taps(place: Tensor) -> Taps:
    low = place.floor()
    return [(low, 1 - (share := place - low)), (low + 1, share)]


def _cubic_taps(place: Tensor) -> Taps:
    (low, after), (_, before) = linear_taps(place)
    near = [(1.25 * x - 2.25) * x * x + 1 for x in (before, after)]
    weights = [-0.75 * before * after * after, *near, -0.75 * after * before * before]
    return [(low + step, weight) for step, weight in enumerate(weights, -1)]


def sample(pixels: Tensor, first: Tensor, sizes: Sequence[Any], axes: Sequence[Taps]) -> Tensor:
    """Return a row of channels for each point, as the weighted sum of its taps. A tap outside the image is 0.

    ``pixels`` has a row for each pixel of several images of these ``sizes``. ``first`` is each point's image.
    """

    def inside(place: Tensor, weight: Tensor, size: Any) -> tuple[Tensor, Tensor]:
        nearest = place.clamp(0, size - 1)
        return nearest.long(), weight * (1 - (place - nearest).abs().clamp(max=1))

    total: Any = None
    for corner in itertools.product(
        *([inside(*tap, size) for tap in own] for own, size in zip(axes, sizes, strict=True))
    ):
        rows = first
        for (place, _), size in zip(corner, sizes, strict=True):
            rows = rows * size + place
        weights = functools.reduce(torch.mul, (weight for _, weight in corner))
        term = pixels.index_select(0, rows.reshape(-1)) * weights.reshape(-1, 1)
        total = term if total is None else total + term
    return total


def _grid_taps(grid: Tensor, size: Any, mode: int, padding: int, align_corners: bool) -> Taps:
    def padded(place: Tensor) -> Tensor:
        if padding == _REFLECTION:
            start, span = (0.0, torch.sym_max(size - 1, 1)) if align_corners else (-0.5, size)
            place = span - ((place - start).abs().fmod(2 * span) - span).abs() + start
        return place if padding == _ZEROS else place.clamp(0, size - 1)

    place = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if mode == _CUBIC:
        return [(padded(tap), weight) for tap, weight in _cubic_taps(place)]
    return [(padded(place).round(), torch.ones_like(place))] if mode == _NEAREST else linear_taps(padded(place))


def grid_sample(input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    count, channels, *sizes = input.shape
    parts = zip(reversed(grid.reshape(count, -1, len(sizes)).unbind(-1)), sizes, strict=True)
    axes = [_grid_taps(part, size, interpolation_mode, padding_mode, align_corners) for part, size in parts]
    rows = sample(input.flatten(2).transpose(1, 2).reshape(-1, channels), torch.arange(count)[:, None], sizes, axes)
    return rows.reshape(count, -1, channels).transpose(1, 2).reshape(count, channels, *grid.shape[1:-1]).contiguous()


def _cubic_weights(length: Any, count: Any, scale: float | None, align_corners: bool) -> Tensor:
    """Return the weight of each pixel in each result. Where the image shrinks, the filter widens."""
    ratio = torch.full((), length, dtype=torch.float32) / count if not scale else torch.full((), 1 / scale)
    if align_corners:
        ratio = torch.full((), length - 1, dtype=torch.float32) / torch.sym_max(count - 1, 1)
    centres = (torch.arange(count)[:, None] + 0.5) * ratio
    x = ((torch.arange(length) + 0.5 - centres) / ratio.clamp(min=1)).abs()
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2))
    return weights / weights.sum(1, keepdim=True)


def _bicubic_antialias(self: Tensor, output_size: Any, align_corners: bool, scales_h: Any, scales_w: Any) -> Any:
    if not self.is_floating_point():
        return None
    sides = zip(self.shape[2:], output_size, (scales_h, scales_w), strict=True)
    rows, columns = (_cubic_weights(*side, align_corners).to(self.dtype) for side in sides)
    return torch.nn.functional.linear(torch.nn.functional.linear(self, columns).mT, rows).mT.contiguous()


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "aten.grid_sampler_3d.default": grid_sample,
    "aten._upsample_bicubic2d_aa.default": _bicubic_antialias,
}
