"""Rotate the values of each row in blocks, which spreads an outlier over its block."""

from __future__ import annotations

import functools
import math

import torch
from torch.fx import Node

from etx.graph import Builder, shape

_FEWEST_MIXED = 4


@functools.cache
def matrix(block: int) -> torch.Tensor:
    """Return Hadamard's matrix, or Hartley's if ``block`` is no power of two. Each is its own inverse."""
    if block.bit_count() == 1:
        signs = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
        return functools.reduce(torch.kron, [signs] * (block.bit_length() - 1), torch.ones(1, 1)) / block**0.5
    places = torch.arange(block, dtype=torch.float64)
    angles = places.outer(places) * (2 * math.pi / block)
    return ((angles.cos() + angles.sin()) / block**0.5).float()


def rotate(x: torch.Tensor, block: int) -> torch.Tensor:
    """Rotate the last axis of ``x``, or undo that rotation. A ``block`` of 1 leaves it as it is."""
    return x if block == 1 else (x.reshape(-1, block) @ matrix(block).to(x.device)).reshape(x.shape)


def largest_block(width: int, most: int) -> int:
    """Return the largest block of at most ``most`` values that divides ``width``, or 1 if none is worth it."""
    return next((block for block in range(most, _FEWEST_MIXED - 1, -1) if width % block == 0), 1)


def insert(add: Builder, x: Node, stored: Node) -> Node:
    """Insert the rotation of ``x`` by the matrix ``stored``, and return it."""
    rotated = add(torch.ops.aten.linear.default, add.reshape(x, [-1, shape(stored)[0]]), stored)
    return add.reshape(rotated, [(x, axis) for axis in range(len(shape(x)))])
