"""Casts to and from float32 inside the delegate. XNNPACK has them, and ExecuTorch leaves them to a slow kernel."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from executorch.backends.xnnpack.partition.config.generic_node_configs import ToDimOrderCopyConfig
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import op_name
from etx_plugin_xnnpack import _compat

_FLOATS = {torch.float16, torch.float32}
# To XNNPACK, an integer is a quantized value with a step of 1.
_INTEGERS = {torch.uint8: schema.XNNDatatype.xnn_datatype_quint8, torch.int8: schema.XNNDatatype.xnn_datatype_qint8}


def _types(node: Node) -> tuple[torch.dtype, torch.dtype]:
    return node.all_input_nodes[0].meta["val"].dtype, node.meta["val"].dtype


class Config(ToDimOrderCopyConfig):
    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        source, (before, after) = node.all_input_nodes[0], _types(node)
        is_plain = all(item.meta["val"].is_contiguous() for item in (source, node)) and node.meta["val"].dim() > 0
        is_data = source.op == "call_function" or source.name in ep.graph_signature.user_inputs
        is_raw = before in _INTEGERS and not any("quantize" in op_name(item) for item in (source, *source.users))
        if is_plain and is_data and ({before, after} == _FLOATS or (is_raw and after == torch.float32)):
            return True
        return super().check_constraints(node, ep)


def rename(program: ExportedProgram) -> None:
    """In a partition. The backend's passes take any ``to_copy`` for a change of layout."""
    for node in program.graph.find_nodes(op="call_function", target=_compat.EDGE_CAST):
        if len(set(_types(node))) > 1:
            node.target, node.args, node.kwargs = _compat.EDGE_CONVERT, (node.args[0], node.meta["val"].dtype), {}
    program.graph_module.recompile()


class Visitor(NodeVisitor):
    target = _compat.EDGE_CONVERT.__name__

    def define_node(self, node: Node, xnn_graph: Any, vals_to_ids: dict[Node, int], debug_handle: int) -> None:
        for item in (node.all_input_nodes[0], node):
            self.define_tensor(item, xnn_graph, vals_to_ids, convert_to_nhwc="XNN_NHWC_NODE" in node.meta)
        source = vals_to_ids[node.all_input_nodes[0]]
        value = xnn_graph.xvalues[source]
        if (kind := _INTEGERS.get(_types(node)[0])) and isinstance(value.xvalue_union, schema.XNNTensorValue):
            value.xvalue_union.datatype = kind
            value.xvalue_union = schema.XNNQuantizedTensorValue(value.xvalue_union, schema.PerTensorQuant(1.0, 0))
        convert = schema.XNNConvert(input_id=source, output_id=vals_to_ids[node], flags=0)
        xnn_graph.xnodes.append(schema.XNode(convert, debug_handle))
