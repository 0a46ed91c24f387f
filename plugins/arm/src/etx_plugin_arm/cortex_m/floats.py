"""Decompose the operators that were kept whole for a kernel, and stayed in float. No portable kernel has them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import Match, Rule, make_pass, shape
from etx_plugin_arm import _compat

edge = _compat.edge.aten


def _linear(match: Match) -> Node:
    add, x = match.add, match["input"]
    rows = add(edge.view_copy.default, x, [-1, shape(x)[-1]])
    result = add(edge.mm.default, rows, add(edge.permute_copy.default, match["weight"], [1, 0]))
    result = add(edge.view_copy.default, result, list(shape(match.node)))
    return result if match["bias"] is None else add(edge.add.Tensor, result, match["bias"])


def _hard_sigmoid(match: Match) -> Node:
    add, (sixth, half) = match.add, (match.constants.add("number", torch.tensor([x])) for x in (1 / 6, 1 / 2))
    return add(edge.clamp.default, add(edge.add.Tensor, add(edge.mul.Tensor, match["self"], sixth), half), 0.0, 1.0)


_FORMS: dict[Any, Any] = {
    edge.linear.default: _linear,
    edge.hardsigmoid.default: _hard_sigmoid,
    edge.hardswish.default: lambda match: match.add(edge.mul.Tensor, match["self"], _hard_sigmoid(match)),
    edge.silu.default: lambda match: match.add(
        edge.mul.Tensor, match["self"], match.add(edge.sigmoid.default, match["self"])
    ),
}

decompose = make_pass(
    *(
        Rule(target, form, where=lambda match: not _compat.is_marked_quantized(match.node))
        for target, form in _FORMS.items()
    ),
    functional=False,
)
