"""``xnnpack/patches``: a float convolution as a plain matrix product.

On processors with AVX2 and no AVX-512, the convolution kernel in ExecuTorch's wheels has 40% of the rate of its
matrix product. Elsewhere the copy of the windows is a loss.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Match,
    Rule,
    layer_weights,
    make_pass,
    shape,
)
from etx_plugin_xnnpack import costs, unfolding

aten = torch.ops.aten
# Each value is copied into a slice, a row of windows, another slice and the whole.
_COPIES = 4
# Larger windows would leave the processor's cache, and raise the program's memory.
_MOST_BYTES = 8 << 20
_FORMS: dict[Any, Any] = {aten.conv1d.default: unfolding.sequence, aten.conv2d.default: unfolding.image}


def _pays(match: Match) -> bool:
    filters, _, *kernel = shape(match["weight"])
    is_plain = match["groups"] == max(match["dilation"]) == 1 and len(kernel) + 2 == len(shape(match.node))
    if not is_plain or not filters or math.prod(kernel) * math.prod(match["stride"]) == 1:
        return False
    return costs.pays(
        match.editor.context.options,
        lambda cost: (filters * cost.matrix + _COPIES * cost.copy) / (filters * cost.convolution),
    )


def _check(match: Match) -> str | None:
    if not (found := layer_weights(match.node, match.constants)):
        return "its weights are not float32 constants of its own"
    if not all(isinstance(size, int) for size in (*shape(match.node), *shape(match["input"]))):
        return "under dynamic shapes, slices would leave the delegate"
    if not 0 < math.prod(shape(match.node)) // len(found[0]) * found[0][0].nbytes <= _MOST_BYTES:
        return "its windows would take too much memory"
    return None


def _unfold(match: Match) -> Node:
    return _FORMS[match.node.target](match.node, match.constants[match["weight"]], match.constants)


run = make_pass(Rule(list(_FORMS), _unfold, where=_pays, check=_check))
