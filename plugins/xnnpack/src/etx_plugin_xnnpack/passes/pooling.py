"""``xnnpack/pooling``: the pools that XNNPACK refuses, such as one that counts its padding, as pools that it takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from etx.graph import make_pass
from etx_plugin_xnnpack.substituting import Substitute, has_fixed_sizes, rule

aten = torch.ops.aten


def _pair(setting: Sequence[int]) -> list[int]:
    return list(setting) * (2 // len(setting))


def _divisors(size: int, kernel: int, step: int, pad: int, rounds_up: bool, counts_padding: bool) -> np.ndarray:
    """Return what PyTorch divides each window's sum by, along one axis."""
    count = (size + 2 * pad - kernel + (step - 1) * rounds_up) // step + 1
    starts = np.arange(count) * step - pad
    starts = starts[starts < size]
    ends = np.minimum(starts + kernel, size + pad)
    return ends - starts if counts_padding else np.minimum(ends, size) - np.maximum(starts, 0)


def _average(
    x: Tensor, kernel: Any, stride: Any, padding: Any, rounds_up: bool, counts_padding: bool, divisor: Any = None
) -> Any:
    """Pad with zeros, pool whole windows, and correct the windows that PyTorch divides by something else."""
    kernel, stride, padding = _pair(kernel), _pair(stride or kernel), _pair(padding)
    if x.dim() == 4 and not (rounds_up or divisor or (counts_padding and any(padding))):
        return None
    sides = list(zip(x.shape[-2:], kernel, stride, padding, strict=True))
    rows, columns = counts = [_divisors(*side, rounds_up, counts_padding) for side in sides]
    ends = [max((len(own) - 1) * s + k - size - p, 0) for own, (size, k, s, p) in zip(counts, sides, strict=True)]
    pads, y = (padding[1], ends[1], padding[0], ends[0]), x if x.dim() == 4 else x[None]
    y = functional.avg_pool2d(functional.pad(y, pads) if any(pads) else y, kernel, stride)
    factors = kernel[0] * kernel[1] / (np.full((1, 1), divisor) if divisor else np.outer(rows, columns))
    y = y if (factors == 1).all() else y * torch.from_numpy(factors[None, None].astype(np.float32))
    return y if x.dim() == 4 else y[0]


def _as_image(x: Tensor) -> Tensor:
    """Make the signal one row. XNNPACK's average pool takes fifteen times as long for one column."""
    return x.reshape(-1, x.shape[-2], 1, x.shape[-1])


def _average_1d(x: Tensor, kernel: Any, stride: Any, padding: Any, *flags: bool) -> Tensor:
    settings: Any = [1, kernel[0]], [1, (stride or kernel)[0]], [0, padding[0]], *flags
    y = _average(_as_image(x), *settings)
    return (aten.avg_pool2d(_as_image(x), *settings) if y is None else y).reshape(*x.shape[:-1], -1)


def _max_1d(x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, rounds_up: bool) -> Tensor:
    settings = [1, kernel[0]], [1, (stride or kernel)[0]], [0, padding[0]], [1, dilation[0]], rounds_up
    return aten.max_pool2d(_as_image(x), *settings).reshape(*x.shape[:-1], -1)


_TABLE: dict[Any, Substitute] = {
    aten.avg_pool2d.default: _average,
    aten.avg_pool1d.default: _average_1d,
    aten.max_pool1d.default: _max_1d,
}
run = make_pass(rule(_TABLE, has_fixed_sizes))
