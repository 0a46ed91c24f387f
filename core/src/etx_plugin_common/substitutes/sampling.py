"""Implement the operators that read an image between its pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_NEAREST = 1
_ZEROS, _BORDER, _REFLECTION = range(3)


def sample(pixels: Tensor, first: Tensor, sizes: Sequence[Any], places: Sequence[Tensor], is_nearest: bool = False) -> Tensor:
    """Interpolate linearly at each point, with zeros outside the image. Return a row of channels for each point.

    ``pixels`` has a row for each pixel of several images of these ``sizes``. ``first`` is the number of each point's
    image, and ``places`` has its coordinate along each axis.
    """
    axes = []
    for place, size in zip(places, sizes, strict=True):
        low = (place := place.clamp(-2, size + 1)).round() if is_nearest else place.floor()
        taps = [(low, torch.ones_like(low))] if is_nearest else [(low, low + 1 - place), (low + 1, place - low)]
        # A tap is inside the image if clamping does not move it.
        clamped = [(at, at.clamp(0, size - 1), share) for at, share in taps]
        axes.append([(inside.long(), share * (1 - (at - inside).abs().clamp(max=1))) for at, inside, share in clamped])
    total: Any = None
    for corner in itertools.product(*axes):
        rows = first
        for (at, _), size in zip(corner, sizes, strict=True):
            rows = rows * size + at
        weights: Any = math.prod(share for _, share in corner)
        term = pixels.index_select(0, rows.reshape(-1)) * weights.reshape(-1, 1)
        total = term if total is None else total + term
    return total


def _coordinates(grid: Tensor, size: Any, padding: int, align_corners: bool) -> Tensor:
    place = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if padding == _REFLECTION:
        start, span = (0.0, torch.sym_max(size - 1, 1)) if align_corners else (-0.5, size)
        distance = (place - start).abs()
        place = span - (distance.fmod(2 * span) - span).abs() + start
    return place if padding == _ZEROS else place.clamp(0, size - 1)


def grid_sample(input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    count, channels, *sizes = input.shape
    parts = reversed(grid.reshape(count, -1, len(sizes)).unbind(-1))
    places = [_coordinates(part, size, padding_mode, align_corners) for part, size in zip(parts, sizes, strict=True)]
    pixels = input.flatten(2).transpose(1, 2).reshape(-1, channels)
    rows = sample(pixels, torch.arange(count)[:, None], sizes, places, interpolation_mode == _NEAREST)
    return rows.reshape(count, -1, channels).transpose(1, 2).reshape(count, channels, *grid.shape[1:-1]).contiguous()


def _cubic_weights(length: Any, count: Any, scale: float | None, align_corners: bool) -> Tensor:
    """Return the weight of each pixel in each result. The filter is as wide as a result's pixels, if those are wider."""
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
