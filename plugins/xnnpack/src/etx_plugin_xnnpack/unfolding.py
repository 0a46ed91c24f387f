"""A convolution as a matrix product over its windows, which are first copied side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Constants,
    arguments,
    shape,
)

aten = torch.ops.aten


def pair(value: Any) -> list[int]:
    """A convolution's stride, padding or dilation, for both axes."""
    return list(value) * (2 // len(value))


def sequence(node: Node, weight: torch.Tensor, constants: Constants) -> Node:
    """A one-dimensional convolution, as a linear."""
    add, given = Builder(node), arguments(node)
    x = add(aten.permute.default, given["input"], [0, 2, 1])
    geometry = (shape(node)[2:], weight.shape[2:], given["stride"])
    x = _columns(add, _padded(add, x, *geometry, given["padding"]), *(part[0] for part in geometry))
    matrix = constants.add(given["weight"].name, weight.transpose(1, 2).flatten(1))
    return add(aten.permute.default, add(aten.linear.default, x, matrix, given["bias"]), [0, 2, 1])


def image(node: Node, weight: torch.Tensor, constants: Constants) -> Node:
    """A two-dimensional convolution of static shape, as one of 1x1."""
    add, given = Builder(node), arguments(node)
    x = add(aten.permute.default, given["input"], [0, 2, 3, 1])
    geometry = (shape(node)[2:], weight.shape[2:], pair(given["stride"]))
    x = _padded(add, x, *geometry, pair(given["padding"]))
    x = _rows(add, _columns(add, x, *(part[1] for part in geometry)), *(part[0] for part in geometry))
    matrix = constants.add(given["weight"].name, weight.permute(0, 2, 3, 1).reshape(len(weight), -1, 1, 1))
    return add(aten.conv2d.default, add(aten.permute.default, x, [0, 3, 1, 2]), matrix, given["bias"])


def _strides_in(taps: int, stride: int) -> int:
    return -(-taps // stride)


def _padded(add: Builder, x: Node, *geometry: Sequence[int]) -> Node:
    """Padded or cut to whole strides. XNNPACK takes no slice with a step, so a stride becomes one position."""
    padding, lengths = list[int](), {}
    for axis, (count, taps, stride, before) in enumerate(zip(*geometry, strict=True), 1):
        lengths[axis] = (count + _strides_in(taps, stride) - 1) * stride
        padding[:0] = before, max(lengths[axis] - before - shape(x)[axis], 0)
    x = add(aten.pad.default, x, [0, 0, *padding]) if any(padding) else x
    for axis, length in lengths.items():
        x = _part(add, x, axis, 0, length)
    return x


def _part(add: Builder, x: Node, axis: int, start: int, length: int) -> Node:
    return x if length == shape(x)[axis] else add(aten.slice.Tensor, x, axis, start, start + length)


def _joined(add: Builder, parts: list[Node]) -> Node:
    return add(aten.cat.default, parts, len(shape(parts[0])) - 1) if len(parts) > 1 else parts[0]


def _columns(add: Builder, x: Node, count: int, taps: int, stride: int) -> Node:
    """Windows along the axis before the channels."""
    *_, length, channels = shape(x)
    axis = len(shape(x)) - 2
    x = add.reshape(x, [*((x, before) for before in range(axis)), length // stride, stride * channels])
    parts = [_part(add, x, axis, start, count) for start in range(_strides_in(taps, stride))]
    parts[-1] = _part(add, parts[-1], axis + 1, 0, (taps % stride or stride) * channels)
    return _joined(add, parts)


def _rows(add: Builder, x: Node, count: int, taps: int, stride: int) -> Node:
    batch, height, width, channels = shape(x)
    if taps == stride > 1:
        x = add(aten.permute.default, add.reshape(x, [batch * count, taps, width, channels]), [0, 2, 1, 3])
        return add.reshape(x, [batch, count, width, taps * channels])
    x = add.reshape(x, [batch, height // stride, stride * width, channels])
    phases = [_part(add, x, 2, phase * width, width) for phase in range(min(stride, taps))]
    return _joined(add, [_part(add, phases[tap % stride], 1, tap // stride, count) for tap in range(taps)])
