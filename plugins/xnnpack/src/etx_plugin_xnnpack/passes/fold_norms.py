"""``xnnpack/fold-norms``: the affine part of a layer norm that only linears read, folded into those."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from etx_plugin_xnnpack import layers
from etx_plugin_xnnpack.builder import Builder, arguments
from etx_plugin_xnnpack.constants import Constants
from etx_plugin_xnnpack.rewriting import rewrite

aten = torch.ops.aten


@rewrite
def run(graph: Graph, constants: Constants) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.layer_norm.default):
        _fold(node, constants)


def _fold(node: Node, constants: Constants) -> None:
    given, readers = arguments(node), list(node.users)
    if given["weight"] not in constants or len(given["normalized_shape"]) != 1:
        return
    if given["bias"] is not None and given["bias"] not in constants:
        return
    if not all(reader.target is aten.linear.default and layers.parts(reader, constants) for reader in readers):
        return
    scale, shift = constants[given["weight"]], constants.get(given["bias"])
    bare = Builder(node)(aten.layer_norm.default, given["input"], given["normalized_shape"], None, None, given["eps"])
    for reader in readers:
        weight, bias = layers.parts(reader, constants)  # type: ignore[misc]
        if shift is not None:
            bias = weight @ shift + (0 if bias is None else bias)
        if layers.set_parts(reader, constants, weight * scale, bias):
            reader.replace_input_with(node, bare)
