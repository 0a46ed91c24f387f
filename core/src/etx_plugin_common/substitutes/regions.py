"""Implement torchvision's ``roi_align``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# With a step of more than half a pixel, at most this many sampling points lie within one pixel of a given pixel.
_SAMPLES_NEAR = 6


def roi_align(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    def bins(column: int, count: int) -> tuple[Tensor, Tensor]:
        """Return the start of each bin, and the size of the bins."""
        start, end = (rois[:, n : n + 1] * spatial_scale - (0.5 if aligned else 0.0) for n in (column, column + 2))
        size = (end - start if aligned else (end - start).clamp(min=1)) / count
        return start + torch.arange(count, dtype=rois.dtype) * size, size

    axes, images = (bins(2, pooled_height), bins(1, pooled_width)), rois[:, :1].long()
    return (
        _pool_by_gathering(input, images, axes, sampling_ratio)
        if sampling_ratio > 0
        else _pool_by_weights(input, images, axes)
    )


def _pool_by_gathering(x: Tensor, images: Tensor, axes: Any, ratio: int) -> Tensor:
    """Pool with a fixed number of sampling points per bin, each of which is interpolated from four pixels."""
    channels, height, width = x.shape[1:]
    pixels = x.permute(0, 2, 3, 1).reshape(-1, channels)
    rows, columns = (
        [tap for n in range(ratio) for tap in _taps(starts + (n + 0.5) * size / ratio, length)]
        for (starts, size), length in zip(axes, (height, width), strict=True)
    )
    total: Any = 0
    for row, row_weight in rows:
        for column, column_weight in columns:
            places = ((images * height + row) * width)[:, :, None] + column[:, None]
            weights = row_weight[:, :, None] * column_weight[:, None]
            total = total + pixels.index_select(0, places.flatten()) * weights.reshape(-1, 1)
    return (total / ratio**2).reshape(*places.shape, channels).permute(0, 3, 1, 2).contiguous()


def _taps(places: Tensor, length: Any) -> list[tuple[Tensor, Tensor]]:
    """Return the two pixels beside each coordinate with their weights, which are 0 over one pixel outside the image."""
    is_inside = (places >= -1) & (places <= length)
    places = torch.where(is_inside, places, 0).clamp(0, length - 1)
    low, share = places.long(), places - places.floor()
    return [(low, torch.where(is_inside, 1 - share, 0)), ((low + 1).clamp(max=length - 1), share)]


def _pool_by_weights(x: Tensor, images: Tensor, axes: Any) -> Tensor:
    """Pool with about one sampling point per pixel, as a weighted sum over all rows and then over all columns."""
    count, channels, height, width = x.shape
    rows, columns = (
        _weights(starts, size, length) for (starts, size), length in zip(axes, (height, width), strict=True)
    )
    rows = rows[:, :, None] * (images == torch.arange(count)).to(x.dtype)[:, None, :, None]
    strips = rows.flatten(2).flatten(0, 1) @ x.permute(0, 2, 1, 3).reshape(count * height, channels * width)
    strips = strips.reshape(rows.shape[0], rows.shape[1] * channels, width)
    result = torch.bmm(strips, columns.transpose(1, 2))
    return result.unflatten(1, (rows.shape[1], channels)).transpose(1, 2).contiguous()


def _weights(starts: Tensor, size: Tensor, length: Any) -> Tensor:
    """Return the weight of each pixel along one dimension, indexed by box, bin and pixel."""
    starts, size = starts[:, :, None, None], size[:, :, None, None]
    count, pixels = size.ceil(), torch.arange(length, dtype=size.dtype)[:, None]
    step = (size / count.clamp(min=1)).clamp(min=1e-6)
    numbers = ((pixels - 1 - starts) / step - 0.5).floor().clamp(min=0) + torch.arange(_SAMPLES_NEAR, dtype=size.dtype)
    places = starts + (numbers + 0.5) * step
    shares = (1 - (places.clamp(0, length - 1) - pixels).abs()).relu() / count.clamp(min=1)
    return torch.where((numbers < count) & (places >= -1) & (places <= length), shares, 0).sum(-1)


SUBSTITUTES: dict[str, Callable[..., Any]] = {"torchvision.roi_align.default": roi_align}
