"""``xnnpack/group-norm``: group norm and instance norm in operators that XNNPACK runs.

Each channel's mean is a pooling, and a small convolution averages those of a group. The mean is taken off twice: the
second time removes the rounding of the first, which would be all that a constant input has.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from etx.graph import Match, Rule, make_pass, shape

aten = torch.ops.aten


def _check(match: Match) -> str | None:
    sizes = shape(match["input"])
    if not match.arguments.get("use_input_stats", True) or match.arguments.get("running_mean") is not None:
        return "it has running statistics"
    if len(sizes) not in (3, 4) or not isinstance(sizes[1], int):
        return "it is not over a sequence or an image with a fixed number of channels"
    if not all(match[name] is None or match[name] in match.constants for name in ("weight", "bias")):
        return "its parameters are not constants"
    return None if match.node.meta["val"].dtype == torch.float32 else "it is not in float32"


def _norm(match: Match) -> Node:
    add, constants, x = match.add, match.constants, match["input"]
    channels, is_line = shape(x)[1], len(shape(x)) == 3
    groups = match.arguments.get("num_groups", channels)
    width = channels // groups
    if width > 1:
        average = constants.add("mean", torch.full((channels, width, 1, 1), 1 / width), is_weight=False)

    def per_channel(values: torch.Tensor) -> Node:
        return constants.add("norm", values.reshape(1, -1, 1, 1), is_weight=False)

    def mean(values: Node) -> Node:
        pooled = add(aten.mean.dim, values, [2, 3], True)
        return add(aten.conv2d.default, pooled, average, None, [1, 1], [0, 0], [1, 1], groups) if width > 1 else pooled

    x = add(aten.unsqueeze.default, x, -1) if is_line else x
    for _ in range(2):
        x = add(aten.sub.Tensor, x, mean(x))
    variance = add(aten.add.Tensor, mean(add(aten.mul.Tensor, x, x)), per_channel(torch.tensor(match["eps"])))
    scale = add(aten.rsqrt.default, variance)
    if match["weight"] is not None:
        scale = add(aten.mul.Tensor, scale, per_channel(constants[match["weight"]]))
    x = add(aten.mul.Tensor, x, scale)
    if match["bias"] is not None:
        x = add(aten.add.Tensor, x, per_channel(constants[match["bias"]]))
    return add(aten.squeeze.dim, x, -1) if is_line else x


run = make_pass(Rule([aten.group_norm.default, aten.instance_norm.default], _norm, check=_check))
