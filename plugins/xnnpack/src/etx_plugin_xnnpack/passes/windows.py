"""``xnnpack/windows``: a one-dimensional convolution as a linear over its windows, laid side by side.

XNNPACK's dynamic quantization takes the linear, with a scale for each position, and leaves the convolution in float.
"""

from __future__ import annotations

import torch
from torch.fx import Graph

from etx_plugin_xnnpack import layers, unfolding
from etx_plugin_xnnpack.builder import arguments, shape
from etx_plugin_xnnpack.constants import Constants
from etx_plugin_xnnpack.rewriting import replace, rewrite

aten = torch.ops.aten
# The windows are a copy of the input, this many times over at most, which only a wide layer pays for.
_MOST_OVERLAP, _FEWEST_CHANNELS = 3, 64


@rewrite
def run(graph: Graph, constants: Constants) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.conv1d.default):
        given, found = arguments(node), layers.parts(node, constants)
        if found is None or len(shape(node)) != 3 or not isinstance(shape(given["input"])[2], int):
            continue
        is_plain = (given["groups"], list(given["dilation"])) == (1, [1])
        if is_plain and min(found[0].shape[:2]) >= _FEWEST_CHANNELS:
            if found[0].shape[2] <= _MOST_OVERLAP * given["stride"][0]:
                replace(node, unfolding.sequence(node, found[0], constants))
