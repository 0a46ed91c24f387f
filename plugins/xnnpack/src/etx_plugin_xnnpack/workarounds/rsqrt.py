"""``xnnpack/rsqrt``: the reciprocal square root as a division. XNNPACK's own gives NaN at 0, and for tiny values."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import Constants, Match, Rule, arguments, make_pass
from etx_plugin_xnnpack._compat import edge

# XNNPACK's square root is wrong in turn for the largest float32 values, whose result here is all but 0.
_SMALLEST, _LARGEST = 1e-30, 1e37


def _as_division(match: Match) -> Node:
    add, x, dtype = match.add, match["self"], match.node.meta["val"].dtype
    if dtype == torch.float32:
        x = add(edge.clamp.default, x, None, _LARGEST)
        if _is_positive(match["self"], match.constants):
            return add(edge.rsqrt.default, x)
    one = match.constants.add("one", torch.ones((), dtype=dtype))
    return add(edge.div.Tensor, one, add(edge.sqrt.default, x))


def _is_positive(node: Any, constants: Constants) -> bool:
    """As a norm's mean of squares is, with its epsilon."""
    if node.target != edge.linear.default or (squares := node.args[0]).target != edge.pow.Tensor_Scalar:
        return False
    weight, bias = (constants.get(arguments(node)[name]) for name in ("weight", "bias"))
    if squares.args[1] != 2 or weight is None or bias is None:
        return False
    return bool((weight >= 0).all() and (bias >= _SMALLEST).all())


def _is_delegated(match: Match) -> bool:
    is_float = match["self"].meta["val"].dtype in (torch.float32, torch.float16)
    return is_float and not match.editor.context.keeps_on_cpu(match.node)


run = make_pass(Rule(torch.ops.aten.rsqrt.default, _as_division, where=_is_delegated), functional=False)
