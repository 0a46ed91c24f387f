"""``xnnpack/shared-bias``: a copy of the bias for each call of a statically quantized layer.

Such a bias is stored in steps that depend on the input's scale, and ExecuTorch gives every call those of the first.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from etx.graph import Match, Rule, make_pass, op_name

aten = torch.ops.aten
_LAYERS = [
    *(aten.linear.default, aten.conv1d.default, aten.conv1d.padding, aten.conv2d.default, aten.conv2d.padding),
    *(aten.conv_transpose1d.default, aten.conv_transpose2d.input),
]


def _is_shared(match: Match) -> bool:
    is_static = op_name(match["input"]) == "quantized_decomposed.dequantize_per_tensor.default"
    return is_static and match["bias"] in match.constants and len(match["bias"].users) > 1


def _with_its_own(match: Match) -> Node:
    bias = match.constants.add("bias", match.constants[match["bias"]].clone(), is_weight=False)
    return match.add(match.node.target, *{**match.arguments, "bias": bias}.values())


run = make_pass(Rule(_LAYERS, _with_its_own, where=_is_shared), functional=False)
