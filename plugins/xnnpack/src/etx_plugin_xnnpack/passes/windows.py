"""``xnnpack/windows``: a one-dimensional convolution as a linear over its windows, laid side by side.

XNNPACK's dynamic quantization takes the linear, with a scale for each position, and leaves the convolution in float.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from etx.graph import (
    Match,
    Rule,
    layer_weights,
    make_pass,
    shape,
)
from etx_plugin_xnnpack import unfolding

aten = torch.ops.aten
# The windows are a copy of the input, this many times over at most, which only a wide layer pays for.
_MOST_OVERLAP, _FEWEST_CHANNELS = 3, 64


def _pays(match: Match) -> bool:
    *channels, taps = shape(match["weight"])
    is_plain = (match["groups"], list(match["dilation"]), len(shape(match.node))) == (1, [1], 3)
    return is_plain and min(channels) >= _FEWEST_CHANNELS and taps <= _MOST_OVERLAP * match["stride"][0]


def _check(match: Match) -> str | None:
    if not layer_weights(match.node, match.constants):
        return "its weights are not float32 constants of its own"
    return None if isinstance(shape(match["input"])[2], int) else "its length is dynamic"


def _unfold(match: Match) -> Node:
    return unfolding.sequence(match.node, match.constants[match["weight"]], match.constants)


run = make_pass(Rule(aten.conv1d.default, _unfold, where=_pays, check=_check))
