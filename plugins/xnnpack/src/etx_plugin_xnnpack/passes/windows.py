"""``xnnpack/windows``: a one-dimensional convolution as a linear over its windows, laid side by side.

XNNPACK's dynamic quantization takes the linear, with a scale for each position, and leaves the convolution in float.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from etx_plugin_xnnpack import layers
from etx_plugin_xnnpack.builder import Builder, arguments, shape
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
                replace(node, _linear(node, found[0], constants))


def _linear(node: Node, weight: torch.Tensor, constants: Constants) -> Node:
    add, given = Builder(node), arguments(node)
    (stride,), (padding,), (_, channels, taps), count = given["stride"], given["padding"], weight.shape, shape(node)[2]
    x = add(aten.permute.default, given["input"], [0, 2, 1])
    # XNNPACK takes no slice with a step, so each stride's positions first become one row.
    spanned = -(-taps // stride)
    rows = count + spanned - 1
    after = rows * stride - padding - shape(x)[1]
    x = add(aten.pad.default, x, [0, 0, padding, max(after, 0)]) if padding or after > 0 else x
    x = add(aten.slice.Tensor, x, 1, 0, rows * stride) if after < 0 else x
    x = add.reshape(x, [(x, 0), rows, stride * channels])
    parts = [add(aten.slice.Tensor, x, 1, start, start + count) for start in range(spanned)] if spanned > 1 else [x]
    if taps % stride:
        parts[-1] = add(aten.slice.Tensor, parts[-1], 2, 0, taps % stride * channels)
    windows = add(aten.cat.default, parts, 2) if spanned > 1 else parts[0]
    matrix = constants.add(given["weight"].name, weight.transpose(1, 2).flatten(1), node)
    return add(aten.permute.default, add(aten.linear.default, windows, matrix, given["bias"]), [0, 2, 1])
