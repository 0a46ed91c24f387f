"""``samsung/expand-alpha``: ``add(x, y, alpha=a)`` as ``add(x, y * a)``, and the same for ``sub``.

ExecuTorch 1.5.1 hands ENN the operator without its alpha, and 1.6.0 leaves it to the CPU. PyTorch may fuse
the product with the sum, so the two differ by the product's rounding, and where the product alone overflows float32.
In float16 that could happen with ordinary values, so there a large ``alpha`` is applied in two halves.
"""

from __future__ import annotations

import numpy as np
import torch
from torch.fx import Node

from etx.graph import Match, Rule, is_tensor, make_pass
from etx_plugin_samsung.options import EnnOptions

aten = torch.ops.aten
_SCALED = [
    overload
    for operator in (aten.add, aten.add_, aten.sub, aten.sub_, aten.subtract, aten.subtract_, aten.rsub)
    for overload in (operator.Tensor, operator.Scalar)
]


def _scaled(match: Match) -> str:
    return "self" if match.node.target in (aten.rsub.Tensor, aten.rsub.Scalar) else "other"


def _check(match: Match) -> str | None:
    """The operator multiplies in its result's type, or a wider one. A product of its own has the operand's type."""
    value = match[_scaled(match)]
    if isinstance(match["alpha"], Node) or (isinstance(value, Node) and not is_tensor(value)):
        return "a number in it is known only at run time"
    if any(node.meta["val"].dtype != torch.float32 for node in (match.node, value) if is_tensor(node)):
        return "a product that is not in float32 could overflow or round where the operator does not"
    return None


def _expand(match: Match) -> None:
    """The node is edited, not replaced, because it may write to its first operand."""
    operands = {name: match[name] for name in ("self", "other")}
    value, alpha = operands[_scaled(match)], match["alpha"]
    # If the other operand and the result are finite, so are half of the product and the sum with that half.
    in_halves = type(match.editor.context.options) is EnnOptions and abs(alpha) > 1
    alpha = alpha / 2 if in_halves else alpha
    if isinstance(value, Node):
        operands[_scaled(match)] = match.add(aten.mul.Tensor, value, alpha)
    else:
        with np.errstate(all="ignore"):
            operands[_scaled(match)] = float(np.float32(value) * np.float32(alpha))
    match.node.args, match.node.kwargs = tuple(operands.values()), {}
    if in_halves:
        match.node.args = (match.add(match.node.target, *match.node.args), operands[scaled := _scaled(match)])
        if scaled == "self":
            match.node.target = aten.sub.Tensor


run = make_pass(Rule(_SCALED, _expand, where=lambda match: match["alpha"] != 1, check=_check), functional=False)
