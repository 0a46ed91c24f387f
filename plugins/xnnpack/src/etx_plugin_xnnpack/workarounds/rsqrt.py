"""``xnnpack/rsqrt``: square roots that are right at the ends of their range.

XNNPACK's reciprocal square root gives NaN at 0, and for tiny values. Its square root is half too large for the largest
float32 values, and gives NaN at infinity.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import Constants, Match, Rule, arguments, is_float, make_pass, packet_name, reached
from etx_plugin_xnnpack._compat import edge

# The reciprocal root of a larger value is all but 0.
_SMALLEST, _LARGEST = 1e-30, 1e37
# A huge value that marks "none" passes through these, and through a product with a constant.
_PASS_ON = {"view_copy", "permute_copy", "slice_copy", "unsqueeze_copy", "expand_copy", "cat", "constant_pad_nd"}
_PASS_ON |= {"add", "sub", "neg", "abs", "relu", "minimum", "maximum", "max_pool2d", "index_select", "getitem"}
# The results of these are computed from ordinary values.
_ORDINARY = {"pow", "linear", "convolution", "bmm", "mm", "addmm", "mean", "sum", "sigmoid", "tanh", "_softmax"}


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


def _for_huge_values(match: Match) -> Node:
    add, x = match.add, match["self"]
    quarter, two = (match.constants.add("factor", torch.tensor(value)) for value in (0.25, 2.0))
    finite = add(edge.clamp.default, x, None, torch.finfo(torch.float32).max)
    root = add(edge.mul.Tensor, add(edge.sqrt.default, add(edge.mul.Tensor, finite, quarter)), two)
    return add(edge.add.Tensor, root, add(edge.sub.Tensor, x, finite))


def _may_be_huge(match: Match) -> bool:
    """Tell whether the argument may be an input, a fill or a quotient. Sums of products are left to the fast form."""

    def is_ordinary(node: Node) -> bool:
        if node in match.constants:
            return bool(match.constants[node].abs().le(_LARGEST).all())
        name, is_constant = packet_name(node), [source in match.constants for source in node.all_input_nodes]
        is_bounded = name in ("clamp", "hardtanh") and node.args[2:] and node.args[2] is not None
        return bool(name in _ORDINARY or is_bounded or "quantize" in name or (name == "mul" and not any(is_constant)))

    def passes_on(node: Node) -> bool:
        name = packet_name(node)
        return name in (*_PASS_ON, "clamp", "mul") or (name == "div" and node.args[1] in match.constants)

    def sources(node: Node) -> list[Node]:
        return list(filter(is_float, node.all_input_nodes)) if passes_on(node) and not is_ordinary(node) else []

    is_float32 = match.node.meta["val"].dtype == match["self"].meta["val"].dtype == torch.float32
    return is_float32 and not all(passes_on(node) or is_ordinary(node) for node in reached([match["self"]], sources))


def _is_delegated(match: Match) -> bool:
    has_kernel = match["self"].meta["val"].dtype in (torch.float32, torch.float16)
    return has_kernel and not match.editor.context.keeps_on_cpu(match.node)


run = make_pass(
    Rule(torch.ops.aten.sqrt.default, _for_huge_values, where=lambda m: _is_delegated(m) and _may_be_huge(m)),
    Rule(torch.ops.aten.rsqrt.default, _as_division, where=_is_delegated),
    functional=False,
)
