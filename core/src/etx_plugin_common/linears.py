"""``common/linears``: rewrite a product with a constant matrix as a linear layer, which is what quantizers look for.

GPT-2's ``Conv1D`` is an example: it stores its weight transposed, and calls ``addmm`` between two reshapes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import (
    Match,
    PassResult,
    Rule,
    make_pass,
    same_shape,
    same_size,
    shape,
)

aten = torch.ops.aten
_PRODUCTS = [aten.mm.default, aten.matmul.default, aten.addmm.default]
_TRANSPOSES = (aten.t.default, aten.numpy_T.default)


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    transposed: dict[Node, Node] = {}

    def as_linear(match: Match) -> None:
        bias, x, matrix = _operands(match)
        if (weight := _stored_matrix(match)) is matrix:
            if matrix not in transposed:
                values, trainable = match.constants[matrix].t(), matrix.name.startswith("p_")
                transposed[matrix] = match.constants.add(f"{matrix.name}_t", values, trainable=trainable)
            weight = transposed[matrix]
        source, result = _without_reshapes(x, match.node)
        match.editor.replace(result, match.add(aten.linear.default, source, weight, bias))

    rule = Rule(_PRODUCTS, as_linear, where=lambda match: _stored_matrix(match) in match.constants, check=_check)
    return make_pass(rule, functional=False)(program, context)


def _operands(match: Match) -> Any:
    """Return the bias or None, the input, and the matrix."""
    return (None, *match.node.args)[-3:]


def _stored_matrix(match: Match) -> Node:
    matrix = _operands(match)[2]
    return matrix.args[0] if matrix.target in _TRANSPOSES else matrix


def _check(match: Match) -> str | None:
    (bias, x, matrix), values = _operands(match), match.constants[_stored_matrix(match)]
    if values.dim() != 2 or len(shape(x)) < 2:
        return "it is not a product of rows with one matrix"
    if values.dtype != torch.float32:
        return "it is not in float32"
    if any(value != 1 for value in match.node.kwargs.values()):
        return "it has an alpha or a beta"
    if bias is not None and (bias not in match.constants or shape(bias) != shape(matrix)[1:]):
        return "what it adds is not one constant for each column"
    return None


def _without_reshapes(x: Node, product: Node) -> tuple[Node, Node]:
    """Return the product's input and result, skipping the reshapes around it if possible.

    A linear layer takes any leading dimensions, and under dynamic shapes a reshape would fall out of the partition.
    """
    after = next(iter(product.users), None)
    if after is not None and len(product.users) == 1 and x.target is after.target is aten.reshape.default:
        before = x.all_input_nodes[0]
        wanted = (*shape(before)[:-1], shape(product)[-1])
        keeps_rows = len(shape(before)) >= 2 and same_size(shape(before)[-1], shape(x)[-1])
        if keeps_rows and same_shape(wanted, shape(after)):
            return before, after
    return x, product
