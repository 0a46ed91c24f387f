"""The mean of a matrix's rows inside the delegate. XNNPACK has it, and ExecuTorch asks only for an image's mean."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from executorch.backends.xnnpack.partition.config.generic_node_configs import MeanDimConfig
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import Builder, op_name
from etx_plugin_xnnpack import _compat

# XNNPACK pools the two axes before the last, whatever the rank.
AXES = [-3, -2]
# It stands for the mean inside a partition, where the backend's passes would change the layout around a mean.
_STAND_IN = _compat.edge.sum.dim_IntList


def of_rows(add: Builder, x: Node) -> Node:
    """Insert the mean of ``x`` over the two axes before its last, and return it."""
    return add(torch.ops.aten.mean.dim, x, AXES)


def _is_of_rows(node: Node) -> bool:
    value = node.all_input_nodes[0].meta["val"]
    is_float = value.dtype == torch.float32 and "quantize" not in op_name(node.all_input_nodes[0])
    return node.args[1:] == (AXES,) and not node.kwargs and is_float and value.dim() > 4 and value.is_contiguous()


class Config(MeanDimConfig):
    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        return self.check_common_constraints(node, ep) if _is_of_rows(node) else super().check_constraints(node, ep)


def rename(program: ExportedProgram) -> None:
    """Give each such mean of a partition its stand-in. The caller recompiles the graph."""
    for node in filter(_is_of_rows, program.graph.find_nodes(op="call_function", target=_compat.edge.mean.dim)):
        node.target = _STAND_IN


class Visitor(NodeVisitor):
    target = _STAND_IN.__name__

    def define_node(self, node: Node, xnn_graph: Any, vals_to_ids: dict[Node, int], debug_handle: int) -> None:
        self.define_nodes_tensor_inputs_outputs(node, xnn_graph, vals_to_ids)
        source, result = vals_to_ids[node.all_input_nodes[0]], vals_to_ids[node]
        xnn_graph.xnodes.append(schema.XNode(schema.XNNGlobalAvgPooling2d(source, result, flags=0), debug_handle))
