"""Implement three-dimensional pooling and adaptive pooling as several pools over fewer dimensions."""

from __future__ import annotations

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

    result = _in_two_steps(pool, self, (1, 1, 0), kernel_size, stride or kernel_size, padding)
    return result / divisor if divisor else result


def _windows(size: Any, count: int) -> list[tuple[Any, Any]]:
    """Return the start and the length of each window of an adaptive pool."""
    return [(n * size // count, ((n + 1) * size + count - 1) // count - n * size // count) for n in range(count)]


def _adaptive(reduce: Callable[..., Tensor], x: Tensor, sizes: Sequence[int]) -> Tensor:
    for axis, count in zip(range(-1, -len(sizes) - 1, -1), reversed(sizes), strict=True):
        x = torch.cat([reduce(x.narrow(axis, *window), axis, True) for window in _windows(x.shape[axis], count)], axis)
    return x


def _adaptive_max(self: Tensor, output_size: Sequence[int]) -> tuple[Tensor, None]:
    return _adaptive(torch.amax, self, output_size), None


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "aten.max_pool3d.default": max_pool3d,
    "aten.avg_pool3d.default": avg_pool3d,
    "aten.adaptive_avg_pool3d.default": lambda self, output_size: _adaptive(torch.mean, self, output_size),
    **{f"aten.adaptive_max_pool{rank}d.default": _adaptive_max for rank in (1, 2, 3)},
}
