"""``xnnpack/linears``: a product with a constant matrix as a linear layer, which is what quantizers look for.

GPT-2's ``Conv1D`` is one: it keeps its weight transposed, and calls ``addmm`` between two reshapes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx_plugin_xnnpack.builder import Builder, same, same_shape, shape
from etx_plugin_xnnpack.constants import Constants

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten.reshape.default)
_TRANSPOSES = (aten.t.default, aten.numpy_T.default)


def run(program: ExportedProgram, context: etx.Context) -> ExportedProgram:
    constants, transposed = Constants(program), {}
    for node in list(program.graph.nodes):
        arguments: Any = node.args
        if node.target in (aten.mm.default, aten.matmul.default):
            arguments = (None, *arguments)
        elif node.target is not aten.addmm.default or any(value != 1 for value in node.kwargs.values()):
            continue
        bias, x, matrix = arguments
        stored = matrix.args[0] if matrix.target in _TRANSPOSES else matrix
        values = constants.get(stored)
        if values is None or values.dim() != 2 or values.dtype != torch.float32 or len(shape(x)) < 2:
            continue
        if bias is not None and (bias not in constants or shape(bias) != shape(matrix)[1:]):
            continue
        if stored is matrix and stored not in transposed:
            transposed[stored] = constants.add(f"{stored.name}_t", values.t(), node, stored.name.startswith("p_"))
        weight = transposed[stored] if stored is matrix else stored
        source, result = _without_reshapes(x, node)
        result.replace_all_uses_with(Builder(node)(aten.linear.default, source, weight, bias))
    constants.sweep()
    return program


def _without_reshapes(x: Node, product: Node) -> tuple[Node, Node]:
    """A linear takes any leading axes, and under dynamic shapes a reshape would leave the partition."""
    after = next(iter(product.users), None)
    if x.target in _RESHAPES and after is not None and len(product.users) == 1 and after.target in _RESHAPES:
        before = x.all_input_nodes[0]
        wanted = (*shape(before)[:-1], shape(product)[-1])
        keeps_rows = len(shape(before)) >= 2 and same(shape(before)[-1], shape(x)[-1])
        if keeps_rows and same_shape(wanted, shape(after)):
            return before, after
    return x, product
