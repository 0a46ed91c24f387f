"""Slices of a tensor that has a dynamic axis, as in rotary positions. ExecuTorch leaves them to the CPU.

XNNPACK takes a size of 0 for the whole axis, however long, so only the axis that is cut need be static.
"""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from executorch.backends.xnnpack.partition.config.generic_node_configs import SliceCopyConfig
from executorch.backends.xnnpack.utils.utils import PERM_NCHW_TO_NHWC
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import arguments, op_name, shape


class Config(SliceCopyConfig):
    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        given = arguments(node)
        source, axis = given["self"], given["dim"]
        is_dynamic = not all(isinstance(size, int) for size in shape(source))
        is_float = source.meta["val"].dtype in (torch.float32, torch.float16) and "quantize" not in op_name(source)
        if not (is_dynamic and is_float and isinstance(shape(source)[axis], int) and node.all_input_nodes == [source]):
            return super().check_constraints(node, ep)
        is_inside = (given["start"] or 0) >= -shape(source)[axis] and shape(node)[axis] > 0
        return given["step"] == 1 and is_inside and self.check_common_constraints(node, ep)


class Visitor(NodeVisitor):
    """Over ExecuTorch's own, which writes the example's sizes."""

    target = "aten.slice_copy.Tensor"

    def define_node(self, node: Node, xnn_graph: Any, *arguments: Any) -> None:
        super().define_node(node, xnn_graph, *arguments)
        added, sizes = xnn_graph.xnodes[-1].xnode_union, shape(node)
        order = PERM_NCHW_TO_NHWC if "XNN_NHWC_NODE" in node.meta else range(len(sizes))
        added.sizes = [sizes[axis] if isinstance(sizes[axis], int) else 0 for axis in order]
