"""``xnnpack/prelu``: PReLU on anything but an image, in plain arithmetic. ExecuTorch takes it, and then fails."""

from __future__ import annotations

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Match,
    Rule,
    make_pass,
    shape,
)

aten = torch.ops.aten


def _in_arithmetic(match: Match) -> Node:
    x, rank, add = match["self"], len(shape(match.node)), Builder(match.node, prefer_float=True)
    slopes = add(aten.reshape.default, match["weight"], [-1, *[1] * (rank - 2)] if rank else [])
    below = add(aten.mul.Tensor, add(aten.relu.default, add(aten.neg.default, x)), slopes)
    return add(aten.sub.Tensor, add(aten.relu.default, x), below)


run = make_pass(
    Rule(aten.prelu.default, _in_arithmetic, where=lambda match: len(shape(match.node)) != 4), functional=False
)
