"""``common/resize``: resize with one matrix product along each axis, and sample a grid by gathering rows.

Each matrix is what PyTorch's own operator makes of an identity matrix, so every mode and rounding rule carries over.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etx.graph import Builder, Match, Rule, make_pass, shape, trace
from etx_plugin_common import _compat
from etx_plugin_common.substitutes.sampling import grid_sample

aten = torch.ops.aten
_RESIZES = [
    aten.upsample_linear1d.vec,
    aten.upsample_bicubic2d.vec,
    aten.upsample_trilinear3d.vec,
    *_compat.ANTIALIASED,
]
_POOLS = {aten.adaptive_avg_pool1d.default: 1, aten.adaptive_avg_pool2d.default: 2, aten.adaptive_avg_pool3d.default: 3}
_MOST_WEIGHTS = 1 << 24
# Most of a large matrix is zeros. It is cut into blocks that each read about this many pixels, up to so many blocks.
_BLOCK_PIXELS, _MOST_BLOCKS, _VECTOR = 32, 24, 32
_FEWEST_CHANNELS, _BICUBIC = 8, 2


def _axes(match: Match) -> range:
    rank = len(shape(match.node))
    return range(rank - _POOLS[match.node.target] if match.node.target in _POOLS else 2, rank)


def _sides(match: Match) -> list[tuple[Any, Any]]:
    """Return each resized axis's size before and after."""
    before, after = shape(match.node.all_input_nodes[0]), shape(match.node)
    return [(before[axis], after[axis]) for axis in _axes(match)]


def _is_needed(match: Match) -> bool:
    if match.node.meta["val"].dtype != torch.float32 or match.editor.context.keeps_on_cpu(match.node):
        return False
    if not all(isinstance(size, int) for side in _sides(match) for size in side):
        return False
    if match.node.target in _POOLS:  # With windows of one size, it is a plain pool.
        return any(before % after for before, after in _sides(match))
    if match.node.target is aten.upsample_bilinear2d.vec:
        # Backends take the ratio of the sizes for the scale, which differs if the result's size was rounded.
        pairs = zip(_sides(match), match["scale_factors"] or (), strict=False)
        return not match["align_corners"] and any(before * scale != after for (before, after), scale in pairs)
    return True


def _check(match: Match) -> str | None:
    is_large = any(before * max(before, after) > _MOST_WEIGHTS for before, after in _sides(match))
    return "its matrix would be too large" if is_large else None


def _matrix(match: Match, number: int) -> Tensor:
    """Return the weight of each pixel in each result, along one of the resized axes. The others have two pixels."""
    before, after = (sides := _sides(match))[number]

    def only(value: Any, others: Any) -> list[Any]:
        return [value if index == number else others for index in range(len(sides))]

    identity = torch.eye(before).reshape(1, before, *only(before, 1)).expand(1, before, *only(before, 2)).contiguous()
    operator: Any = match.node.target
    if operator in _POOLS:
        result = operator(identity, only(after, 2))
    elif scales := match["scale_factors"]:
        result = operator(identity, None, match["align_corners"], only(scales[number], 1.0))
    else:
        result = operator(identity, only(after, 2), match["align_corners"], None)
    return result[(0, slice(None), *only(slice(None), 0))].t()


def _blocks(matrix: Tensor) -> list[tuple[int, Tensor]]:
    """Cut the matrix into groups of results. Return the first pixel that each reads, and its weights."""
    results, pixels = matrix.shape
    count = min(pixels // _BLOCK_PIXELS, _MOST_BLOCKS) if pixels > 3 * _BLOCK_PIXELS else 1
    blocks = []
    for block in matrix.split(math.ceil(results / count / _VECTOR) * _VECTOR):
        used = block.any(0).nonzero()[:, 0].tolist() if count > 1 else [0, pixels - 1]
        blocks.append((used[0], block[:, used[0] : used[-1] + 1].contiguous()))
    return blocks


def _as_products(match: Match) -> Node:
    steps = [(axis, _matrix(match, number)) for number, axis in enumerate(_axes(match))]
    steps = [(axis, matrix) for axis, matrix in steps if not torch.equal(matrix, torch.eye(len(matrix)))] or steps[-1:]
    # The last axis needs no transposes, so it is resized where the image is largest.
    grows = math.prod(after / before for before, after in _sides(match)) > 1
    plans: Sequence[Any] = [(axis, _blocks(matrix)) for axis, matrix in (steps if grows else reversed(steps))]

    def resize(x: Tensor) -> Tensor:
        for axis, blocks in plans:
            x = x.transpose(axis, -1)
            inputs = [x if block.shape[1] == x.shape[-1] else x[..., at : at + block.shape[1]] for at, block in blocks]
            parts = [torch.nn.functional.linear(own, block) for own, (_, block) in zip(inputs, blocks, strict=True)]
            x = (torch.cat(parts, -1) if parts[1:] else parts[0]).transpose(axis, -1)
        return x.contiguous()

    return trace(Builder(match.node, prefer_float=True), match.constants, resize, match.node.args[0])


def _has_wide_pixels(match: Match) -> bool:
    """The runtime's own kernel finds the four pixels anew for each channel, which does no harm if there are few."""
    sizes = (*shape(match["input"]), *shape(match["grid"]))
    is_plain = match["interpolation_mode"] != _BICUBIC and all(isinstance(size, int) for size in sizes)
    is_free = match.node.meta["val"].dtype == torch.float32 and not match.editor.context.keeps_on_cpu(match.node)
    return is_plain and is_free and sizes[1] >= _FEWEST_CHANNELS


def _as_gathers(match: Match) -> Node:
    return trace(Builder(match.node, prefer_float=True), match.constants, grid_sample, **match.arguments)


_RULES = [
    Rule([*_RESIZES, *_POOLS, aten.upsample_bilinear2d.vec], _as_products, where=_is_needed, check=_check),
    Rule([aten.grid_sampler.default, aten.grid_sampler_2d.default], _as_gathers, where=_has_wide_pixels),
]
run = make_pass(*_RULES, functional=False)
