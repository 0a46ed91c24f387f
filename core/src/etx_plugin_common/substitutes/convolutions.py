"""Implement deformable and transposed three-dimensional convolutions with two-dimensional ones and linears."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d, pad

from etx_plugin_common.substitutes.sampling import linear_taps, sample


def _deform_conv2d(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, groups: int, use_mask: bool, **given: Any
) -> Tensor:
    """Read each tap between the pixels, and make the taps the channels of a 1x1 convolution."""
    (count, channels, *sizes), kernel, results = input.shape, weight.shape[2:], offset.shape[2:]
    parts = given["offset_groups"]
    # The axes of a point are its image, its row and column, its group of offsets, and its tap's row and column.
    offsets = offset.reshape(count, parts, *kernel, 2, *results).permute(4, 0, 5, 6, 1, 2, 3)
    places = []
    for axis, name in enumerate("hw"):
        starts = torch.arange(results[axis]) * given[f"stride_{name}"] - given[f"pad_{name}"]
        taps = torch.arange(kernel[axis]) * given[f"dilation_{name}"]
        steps = starts.reshape(-1, *[1] * (4 - axis)) + taps.reshape(-1, *[1] * (1 - axis))
        places.append(linear_taps(offsets[axis] + steps.to(offset.dtype)))
    pixels = input.reshape(count * parts, channels // parts, -1).transpose(1, 2).reshape(-1, channels // parts)
    rows = sample(pixels, torch.arange(count * parts).reshape(count, 1, 1, parts, 1, 1), sizes, places)
    if use_mask:
        rows = rows * mask.flatten(2).transpose(1, 2).reshape(-1, 1)
    columns = rows.reshape(count, *results, parts, -1, channels // parts).transpose(-1, -2).flatten(3)
    return conv2d(columns.permute(0, 3, 1, 2), weight.flatten(1)[..., None, None], bias, groups=groups).contiguous()


def _conv_transpose3d(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **given: Any) -> Tensor:
    """Convolve each frame with every frame of the kernel, and add the results up at their places in time."""
    names = ("stride", "padding", "output_padding", "dilation")
    stride, padding, extra, dilation = (list(given[name]) * (3 // len(given[name])) for name in names)
    x = input if input.dim() == 5 else input[None]
    count, frames, taps = x.shape[0], x.shape[2], weight.shape[2]
    images = x.transpose(1, 2).flatten(0, 1)
    y = conv_transpose2d(images, weight.flatten(1, 2), None, stride[1:], padding[1:], extra[1:], groups, dilation[1:])
    sizes, length = y.shape[2:], (frames - 1) * stride[0] + (taps - 1) * dilation[0] + 1 + extra[0]
    y = y.reshape(count, frames, -1, taps, sizes[0] * sizes[1]).transpose(1, 2)
    if taps == stride[0] and dilation[0] == 1:
        total = y.flatten(2, 3)
    else:
        spread = [pad(y[:, :, :, tap : tap + 1], (0, 0, 0, stride[0] - 1)).flatten(2, 3) for tap in range(taps)]
        total = sum(pad(part, (0, 0, n * dilation[0], (taps - 1 - n) * dilation[0])) for n, part in enumerate(spread))  # type: ignore[assignment]
    total = (pad(total, (0, 0, 0, extra[0])) if extra[0] else total)[:, :, padding[0] : length - padding[0]]
    total = (total if bias is None else total + bias[:, None, None]).unflatten(-1, sizes)
    return (total if input.dim() == 5 else total[0]).contiguous()


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "torchvision.deform_conv2d.default": _deform_conv2d,
    "aten.conv_transpose3d.input": _conv_transpose3d,
}
