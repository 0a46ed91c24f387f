"""``arm/insert-table``: each quantized function of one input as a TOSA TABLE. Float ones stay."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import PassResult
from etx_plugin_arm import _compat
from etx_plugin_arm.arithmetic import tables
from etx_plugin_arm.quantization import pointwise
from etx_plugin_arm.quantization.quantizer import calibrated_range


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    graph, changed = program.graph, False
    for node in list(graph.nodes):
        function, sides = _function(program, node), _compat.folded_quantization(node)
        if function is None or sides is None:
            continue
        with _compat.real_tensors():
            table = tables.build(functools.partial(_on_arrays, function), *sides, calibrated_range(node))
            entries = _compat.add_constant(program, f"b_{node.name}_etx_table", torch.from_numpy(table.entries))
        with graph.inserting_before(node):
            result = graph.call_function(_compat.backend.tosa.TABLE.default, (node.args[0], entries))
            result.meta.update({key: node.meta[key] for key in ("input_qparams", "output_qparams")})
            if table.scale is not None:
                dtype = getattr(torch, sides[1].dtype)
                result = graph.call_function(_compat.backend.tosa.RESCALE.default, (result, dtype, [table.scale], 0, 0))
        node.replace_all_uses_with(result)
        graph.erase_node(node)
        changed = True
    return PassResult(program, changed)


def _function(program: ExportedProgram, node: Node) -> Callable[[torch.Tensor], torch.Tensor] | None:
    if node.target is _compat.edge.etx_arm.pointwise.default:
        return functools.partial(pointwise.evaluate, chain=str(node.args[1]))
    return _compat.table_function(program, node)


def _on_arrays(function: Callable[[torch.Tensor], torch.Tensor], x: np.ndarray) -> np.ndarray:
    return function(torch.from_numpy(x)).numpy()
