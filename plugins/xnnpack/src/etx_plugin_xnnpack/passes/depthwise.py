"""``xnnpack/depthwise``: a depthwise convolution of more than 25 taps, as a sum of smaller, dilated ones."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Match,
    Rule,
    layer_weights,
    make_pass,
    shape,
)
from etx_plugin_xnnpack import taps, unfolding

aten = torch.ops.aten
_CONVOLUTIONS = [aten.conv1d.default, aten.conv2d.default, aten.conv1d.padding, aten.conv2d.padding]


def _is_large(match: Match) -> bool:
    sizes = shape(match["weight"])
    return match["groups"] > 1 and sizes[:2] == (match["groups"], 1) and math.prod(sizes[2:]) > taps.KERNELS[-1]


def _check(match: Match) -> str | None:
    if not layer_weights(match.node, match.constants):
        return "its weights are not float32 constants of its own"
    return None if len(shape(match["input"])) == len(shape(match["weight"])) else "its input has no batch axis"


def _split(match: Match) -> Node:
    node, given, constants = match.node, match.arguments, match.constants
    weight = constants[given["weight"]]
    add, x, is_line = Builder(node), given["input"], weight.dim() == 3
    stride, dilation = unfolding.pair(given["stride"]), unfolding.pair(given["dilation"])
    if is_line:
        x, weight, stride[1], dilation[1] = add(aten.unsqueeze.default, x, -1), weight[..., None], 1, 1
    spans = [(size - 1) * step for size, step in zip(weight.shape[2:], dilation, strict=True)]
    if isinstance(given["padding"], str):
        margins = [(span // 2, span - span // 2) if given["padding"] == "same" else (0, 0) for span in spans]
    else:
        margins = [(size, size) for size in ([*given["padding"], 0] if is_line else unfolding.pair(given["padding"]))]

    left, total = weight.clone(), None
    for piece in taps.cover(*weight.shape[2:]):
        where: Any = (..., *(slice(run.start, run.stop, run.step) for run in piece))
        part = constants.add(given["weight"].name, left[where].clone())
        left[where] = 0  # Pieces may overlap.
        # The taps that a piece leaves out at an edge take the place of as much padding.
        own = [
            (front - run[0] * step, back - span + run[-1] * step)
            for (front, back), run, step, span in zip(margins, piece, dilation, spans, strict=True)
        ]
        padding = [max(min(margin), 0) for margin in own]
        rest = [(front - size, back - size) for (front, back), size in zip(own, padding, strict=True)]
        steps = [step * run.step if len(run) > 1 else 1 for run, step in zip(piece, dilation, strict=True)]
        bias = given["bias"] if total is None else None
        result = add(aten.conv2d.default, _shifted(add, x, rest), part, bias, stride, padding, steps, given["groups"])
        total = result if total is None else add(aten.add.Tensor, total, result)
    assert total is not None
    return add(aten.squeeze.dim, total, -1) if is_line else total


def _shifted(add: Builder, x: Node, margins: list[tuple[int, int]]) -> Node:
    """``x`` padded by the positive margins, and then cropped by the negative: it may be smaller than the crop."""
    if any(padding := [max(size, 0) for margin in reversed(margins) for size in margin]):
        x = add(aten.pad.default, x, padding)
    for axis, (front, back) in enumerate(margins, 2):
        if front < 0 or back < 0:
            x = add(aten.slice.Tensor, x, axis, max(-front, 0), back if back < 0 else None)
    return x


run = make_pass(Rule(_CONVOLUTIONS, _split, where=_is_large, check=_check))
