"""``qualcomm/gelu``: compute GELU with a sigmoid in float16.

QNN's own float16 GELU is up to 0.001 off for negative inputs, where most of a transformer's are. That error does not
cancel in the next layer, and is most of the noise of such a model.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx import Node

from etx.graph import Match, Rule, make_pass, trace

# GELU is ``x * sigmoid(p(x))`` for an odd polynomial p. That is exact for the tanh form, and else within 0.00003.
_COEFFICIENTS = {
    "none": (1.59501577, 0.0740112920, -0.000703033577),
    "tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
}
# Beyond this the sigmoid is 0 or 1.
_LARGEST = 8.0


def _gelu(x: Tensor, form: str) -> Tensor:
    bounded, (*lower, highest) = x.clamp(-_LARGEST, _LARGEST), _COEFFICIENTS[form]
    square = bounded * bounded
    factor = (square + lower.pop() / highest) * highest  # In the other order, a product would be too small for float16.
    while lower:
        factor = factor * square + lower.pop()
    return x * (factor * bounded).sigmoid()


def _rewrite(match: Match) -> Node:
    return trace(match.add, match.constants, _gelu, match["self"], match["approximate"])


run = make_pass(
    Rule(torch.ops.aten.gelu.default, _rewrite, where=lambda match: match.node.meta["val"].dtype == torch.float32)
)
