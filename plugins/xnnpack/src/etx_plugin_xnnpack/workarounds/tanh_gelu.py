"""``xnnpack/tanh-gelu``: GELU's tanh form as a sigmoid, for ExecuTorch 1.5, which would compute the erf form."""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from etx.graph import Builder, Match, Rule, make_pass
from etx_plugin_xnnpack import _compat

aten = torch.ops.aten
# From here on, the sigmoid is 0 or 1 in float32.
_SATURATED = 128.0


def _is_at_risk(match: Match) -> bool:
    return match["approximate"] == "tanh" and not _compat.has_tanh_gelu()


def _check(match: Match) -> str | None:
    return None if match.node.meta["val"].dtype == torch.float32 else "it is not in float32"


def _as_sigmoid(match: Match) -> Node:
    """The same function, as (1 + tanh u) / 2 = sigmoid 2u."""
    add, x, slope = Builder(match.node, prefer_float=True), match["self"], 2 * math.sqrt(2 / math.pi)
    factor = add(aten.add.Tensor, add(aten.mul.Tensor, add(aten.pow.Tensor_Scalar, x, 2), slope * 0.044715), slope)
    # The cube of a large value overflows, and XNNPACK's sigmoid of that is NaN. It fuses the clamp with the product.
    argument = add(aten.clamp.default, add(aten.mul.Tensor, x, factor), -_SATURATED, _SATURATED)
    return add(aten.mul.Tensor, x, add(aten.sigmoid.default, argument))


run = make_pass(Rule(aten.gelu.default, _as_sigmoid, where=_is_at_risk, check=_check))
