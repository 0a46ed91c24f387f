"""``arm/insert-rescale``: each dequantize that feeds a quantize, as one TOSA RESCALE or as nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import PassResult, module_paths
from etx_plugin_arm import _compat
from etx_plugin_arm.arithmetic.integer import Quantization, check_rescale

_DECOMPOSED = _compat.edge.quantized_decomposed


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    graph, changed = program.graph, False
    for quantize in graph.find_nodes(op="call_function", target=_DECOMPOSED.quantize_per_tensor.default):
        dequantize = quantize.all_input_nodes[0]
        if dequantize.target is not _DECOMPOSED.dequantize_per_tensor.default:
            continue
        with graph.inserting_before(quantize):
            quantize.replace_all_uses_with(_requantized(dequantize, quantize))
        graph.erase_node(quantize)
        if not dequantize.users:
            graph.erase_node(dequantize)
        changed = True
    return PassResult(program, changed)


def _requantized(dequantize: Node, quantize: Node) -> Node:
    source, result = _quantization(dequantize), _quantization(quantize)
    node, graph, dtype = dequantize.all_input_nodes[0], quantize.graph, getattr(torch, result.dtype)
    if (source.scale, source.zero_point, source.dtype) == (result.scale, result.zero_point, result.dtype):
        low, high = source.low, source.high
    else:
        check_rescale(source, result, _place(quantize))
        arguments = (node, dtype, [source.scale / result.scale], source.zero_point, result.zero_point)
        node = graph.call_function(_compat.backend.tosa.RESCALE.default, arguments)
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    # RESCALE saturates at the limits of the type. The one code that a symmetric range leaves out is harmless.
    if result.low > low + 1 or result.high < high:
        node = graph.call_function(_compat.edge.aten.clamp.default, (node, result.low, result.high))
    return node


def _quantization(node: Node) -> Quantization:
    arguments: Any = node.args
    return Quantization(*arguments[1:5], str(arguments[5]).removeprefix("torch."))  # type: ignore[call-arg]


def _place(node: Node) -> str:
    return next((paths[-1] for near in (*node.users, node) if (paths := module_paths(near))), node.name)
