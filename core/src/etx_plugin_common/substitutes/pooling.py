"""Implement three-dimensional pooling and adaptive pooling as several pools over fewer dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _in_two_steps(pool: Callable[..., Tensor], x: Tensor, idle: Sequence[int], *settings: Sequence[int]) -> Tensor:
    """Pool within each plane, and then across the planes. ``idle`` holds the neutral value of each setting."""
    each = [list(setting) * (3 // len(setting)) for setting in settings]
    planes = pool(x.flatten(-4, -3), *(setting[1:] for setting in each))
    planes = planes.unflatten(-3, x.shape[-4:-2])
    through = pool(planes.flatten(-2), *([setting[0], own] for setting, own in zip(each, idle, strict=True)))
    return through.unflatten(-1, planes.shape[-2:])


def max_pool3d(self: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Tensor:
    def pool(x: Tensor, *settings: Any) -> Tensor:
        return torch.ops.aten.max_pool2d(x, *settings, ceil_mode)

    return _in_two_steps(pool, self, (1, 1, 0, 1), kernel_size, stride or kernel_size, padding, dilation)


def avg_pool3d(
    self: Tensor, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool, count_include_pad: bool, **rest: Any
) -> Tensor:
    divisor = rest["divisor_override"]

    def pool(x: Tensor, *settings: Any) -> Tensor:
        return torch.ops.aten.avg_pool2d(x, *settings, ceil_mode, count_include_pad, divisor and 1)

    x = self if self.is_floating_point() else self.double()  # Each step would round integers.
    result = _in_two_steps(pool, x, (1, 1, 0), kernel_size, stride or kernel_size, padding)
    result = result / divisor if divisor else result
    return result if x is self else (result + result.sign() * 1e-6).to(self.dtype)


def _windows(size: Any, count: int) -> list[tuple[Any, Any]]:
    """Return the start and the length of each window of an adaptive pool."""
    return [(n * size // count, ((n + 1) * size + count - 1) // count - n * size // count) for n in range(count)]


def _adaptive(reduce: Callable[..., Tensor], x: Tensor, sizes: Sequence[int]) -> Tensor:
    for axis, count in zip(range(-1, -len(sizes) - 1, -1), reversed(sizes), strict=True):
        x = torch.cat([reduce(x.narrow(axis, *window), axis, True) for window in _windows(x.shape[axis], count)], axis)
    return x


def _adaptive_max(self: Tensor, output_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The indices are those of the first maximum in each window. They cost nothing unless they are read."""
    x, sizes = self, self.shape[-len(output_size) :]
    places = torch.arange(math.prod(sizes)).reshape(sizes).expand_as(self)
    for axis, count in zip(range(-1, -len(sizes) - 1, -1), reversed(output_size), strict=True):
        windows = [[part.narrow(axis, *window) for part in (x, places)] for window in _windows(x.shape[axis], count)]
        places = torch.cat([own.gather(axis, values.argmax(axis, True)) for values, own in windows], axis)
        x = torch.cat([values.amax(axis, True) for values, _ in windows], axis)
    return x, places


def _max_pool3d_with_indices(
    self: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Tensor, Tensor]:
    each = [list(setting) * (3 // len(setting)) for setting in (kernel_size, stride or kernel_size, padding, dilation)]
    pool, area = torch.ops.aten.max_pool2d_with_indices, self.shape[-2] * self.shape[-1]
    planes, within = pool(self.flatten(-4, -3), *(setting[1:] for setting in each), ceil_mode)
    columns, within = (part.unflatten(-3, self.shape[-4:-2]).flatten(-2) for part in (planes, within))
    values, places = pool(columns, *([s[0], idle] for s, idle in zip(each, (1, 1, 0, 1), strict=True)), ceil_mode)
    frames = places // columns.shape[-1]
    indices = frames * area + within.gather(-2, frames)
    return values.unflatten(-1, planes.shape[-2:]), indices.unflatten(-1, planes.shape[-2:])


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "aten.max_pool3d.default": max_pool3d,
    "aten.max_pool3d_with_indices.default": _max_pool3d_with_indices,
    "aten.avg_pool3d.default": avg_pool3d,
    "aten.adaptive_avg_pool3d.default": lambda self, output_size: _adaptive(torch.mean, self, output_size),
    **{f"aten.adaptive_max_pool{rank}d.default": _adaptive_max for rank in (1, 2, 3)},
}
