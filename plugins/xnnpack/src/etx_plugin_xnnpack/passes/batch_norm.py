"""``xnnpack/batch-norm``: a batch norm folded into the layer before it, so that later passes see one layer."""

from __future__ import annotations

import torch
from torch.fx import Graph

from etx_plugin_xnnpack import layers
from etx_plugin_xnnpack.builder import arguments, shape
from etx_plugin_xnnpack.constants import Constants
from etx_plugin_xnnpack.rewriting import replace, rewrite


@rewrite
def run(graph: Graph, constants: Constants) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default):
        given = arguments(node)
        layer, sources = given["input"], [given[name] for name in ("running_mean", "running_var", "weight", "bias")]
        if given["training"] or len(layer.users) > 1 or not layers.parts(layer, constants):
            continue
        if None in sources[:2] or not all(source is None or source in constants for source in sources):
            continue
        mean, variance, weight, bias = map(constants.get, sources)
        scale = torch.rsqrt(variance + given["eps"]) * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - scale * mean  # type: ignore[operator]
        if layers.channel_axis(layer) + len(shape(layer)) == 1 and layers.fold_after(layer, constants, scale, shift):
            replace(node, layer)
