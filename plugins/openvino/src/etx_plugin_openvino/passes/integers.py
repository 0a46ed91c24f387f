"""``openvino/integers``: quantized layers and tables in the forms that OpenVINO keeps in int8.

Its converter takes ``dequantize`` for a no-op, so a weight becomes a cast and a product. It quantizes an input as it
runs only where the processor has VNNI, so that is written out: each row is scaled to one fixed range, and the result is
scaled back. The product is a 1x1 convolution, which without VNNI has twice the rate of its int8 matrix product.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from etx.graph import Builder, Match, Rule, arguments, make_pass, op_name, shape
from etx_plugin_openvino import _compat

edge, quantized = _compat.edge, _compat.quantized
_BY_ROWS = "quantized_decomposed.dequantize_per_channel.default"
_MIDDLE, _LARGEST = 128, 127


def _is_stored(node: Any, match: Match) -> bool:
    given = arguments(node)
    if op_name(node) != _BY_ROWS or given["axis"] != 0 or given["input"] not in match.constants:
        return False
    return given["zero_points"] is None or not match.constants[given["zero_points"]].any()


def _floats(add: Builder, codes: Node) -> Node:
    return add(_compat.EDGE_CAST, codes, dtype=torch.float32, dim_order=list(range(len(shape(codes)))))


def _scales(match: Match, weight: Node) -> Node:
    scales = match.constants[arguments(weight)["scales"]].float()
    return match.constants.add("scales", scales.reshape(-1, *[1] * (len(shape(weight)) - 1)), is_weight=False)


def _weight(match: Match) -> Node:
    return match.add(edge.mul.Tensor, _floats(match.add, match["input"]), _scales(match, match.node))


def _lookup(match: Match) -> Node:
    add, table = match.add, match["weight"]
    codes, scales = (add(edge.embedding.default, x, match["indices"]) for x in (table.args[0], _scales(match, table)))
    return add(edge.mul.Tensor, _floats(add, codes), scales)


def _linears(match: Match) -> None:
    """All that read one input, which is quantized once."""
    add, constants, x = match.add, match.constants, match["input"].args[0]

    def number(value: float) -> Node:
        return constants.add("number", torch.tensor([float(value)]), is_weight=False)

    highest, lowest = (add(end, x, [-1], True) for end in (edge.amax.default, edge.amin.default))
    peak = add(edge.maximum.default, add(edge.maximum.default, highest, add(edge.neg.default, lowest)), number(1e-30))
    step = add(edge.mul.Tensor, peak, number(1 / _LARGEST))
    codes = add(edge.mul.Tensor, x, add(edge.div.Tensor, number(_LARGEST), peak))
    codes = add(edge.add.Tensor, codes, number(_MIDDLE))
    for convert in (quantized.quantize_per_tensor.default, quantized.dequantize_per_tensor.default):
        codes = add(convert, codes, 1.0, 0, 0, 255, torch.uint8)
    pixels = add(edge.view_copy.default, codes, [1, 1, math.prod(shape(x)[:-1]), shape(x)[-1]])
    pixels = add(edge.permute_copy.default, pixels, [0, 3, 1, 2])
    for linear in list(match.node.users):
        given, add = arguments(linear), Builder(linear)
        stored = arguments(given["weight"])
        weight, scales = constants[stored["input"]], constants[stored["scales"]].float()
        kernel = _floats(add, constants.add(stored["input"].name, weight[..., None, None]))
        kernel = add(edge.mul.Tensor, kernel, constants.add("scales", scales.reshape(-1, 1, 1, 1), is_weight=False))
        offset = constants.add("offset", weight.sum(1) * scales * -_MIDDLE)
        result = add(edge.convolution.default, pixels, kernel, offset, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
        result = add(edge.view_copy.default, add(edge.permute_copy.default, result, [0, 2, 3, 1]), list(shape(linear)))
        result = add(edge.mul.Tensor, result, step)
        match.editor.replace(linear, result if given["bias"] is None else add(edge.add.Tensor, result, given["bias"]))


def _is_read_by_linears(match: Match) -> bool:
    is_static = all(isinstance(size, int) and size for size in shape(match.node))
    return (
        is_static
        and match["input"] not in match.constants
        and all(
            op_name(user) == "aten.linear.default"
            and _is_stored(user.args[1], match)
            and not match.editor.context.keeps_on_cpu(user)
            for user in match.node.users
        )
    )


run = make_pass(
    Rule(quantized.dequantize_per_tensor.tensor, _linears, where=_is_read_by_linears),
    Rule(edge.embedding.default, _lookup, where=lambda match: _is_stored(match["weight"], match)),
    Rule(quantized.dequantize_per_channel.default, _weight, where=lambda match: _is_stored(match.node, match)),
    functional=False,
)
