"""``samsung/expand-alpha``: ``add(x, y, alpha=a)`` as ``add(x, y * a)``, and the same for ``sub``.

ExecuTorch 1.5.1 hands ENN the operator without its alpha, and 1.6.0 leaves it to the CPU.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from etx.graph import Match, Rule, make_pass

aten = torch.ops.aten
_SCALED = [
    overload
    for operator in (aten.add, aten.add_, aten.sub, aten.sub_, aten.subtract, aten.rsub)
    for overload in (operator.Tensor, operator.Scalar)
]


def _expand(match: Match) -> None:
    """The node is edited, not replaced, because it may write to its first operand."""
    operands, scaled = list(match.node.args[:2]), 0 if match.node.target in (aten.rsub.Tensor, aten.rsub.Scalar) else 1
    value, alpha = match["other" if scaled else "self"], match["alpha"]
    operands[scaled] = match.add(aten.mul.Tensor, value, alpha) if isinstance(value, Node) else value * alpha
    match.node.args, match.node.kwargs = tuple(operands), {}


run = make_pass(Rule(_SCALED, _expand, where=lambda match: match["alpha"] != 1), functional=False)
