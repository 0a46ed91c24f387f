"""Mend the types that ExecuTorch's passes trace between taking the conversions off and putting the kernels in.

There a linear of int8 seems to give int32, and a sigmoid float32. A matrix product of two such values would fail, and a
clamp would keep its bounds as real numbers and apply them to the integers.
"""

from __future__ import annotations

import torch
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule, Node

from etx.graph import is_tensor
from etx_plugin_arm import _compat


def _operands(module: GraphModule) -> list[tuple[Node, Node]]:
    products = module.graph.find_nodes(op="call_function", target=_compat.edge.aten.bmm.default)
    return [(node, operand) for node in products if _compat.gives_int8(node) for operand in node.all_input_nodes]


class CastOperands(ExportPass):
    def call(self, graph_module: GraphModule) -> PassResult:
        for node, operand in _operands(graph_module):
            with graph_module.graph.inserting_before(node):
                cast = graph_module.graph.call_function(_compat.EDGE_CAST, (operand,), {"dtype": torch.int8})
            node.replace_input_with(operand, cast)
        return super().call(graph_module)


class DropCasts(ExportPass):
    def call(self, graph_module: GraphModule) -> PassResult:
        for node, cast in _operands(graph_module):
            node.replace_input_with(cast, cast.all_input_nodes[0])
        graph_module.graph.eliminate_dead_code()
        graph_module.recompile()
        return PassResult(graph_module, True)


class RetypeResults(ExportPass):
    """This lasts until the graph is traced again."""

    def call(self, graph_module: GraphModule) -> PassResult:
        for node in graph_module.graph.nodes:
            if is_tensor(node) and _compat.gives_int8(node):
                node.meta["val"] = node.meta["val"].to(torch.int8)
        return PassResult(graph_module, True)
