"""Keep a quantized linear's result int8 while ExecuTorch's passes trace the graph again.

Its int32 bias would make the result int32 until the kernel takes its place. A matrix product that reads it then fails,
and a ReLU is applied to the integers as if their zero point were 0.
"""

from __future__ import annotations

import torch
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule, Node

from etx.graph import arguments
from etx_plugin_arm._compat import EDGE_CAST

edge = ops.edge.aten


def _biases(module: GraphModule) -> list[tuple[Node, Node]]:
    linears = module.graph.find_nodes(op="call_function", target=edge.linear.default)
    return [(node, bias) for node in linears if (bias := arguments(node)["bias"])]


class Narrow(ExportPass):
    def call(self, graph_module: GraphModule) -> PassResult:
        for node, bias in _biases(graph_module):
            if bias.meta["val"].dtype == torch.int32:
                with graph_module.graph.inserting_before(node):
                    cast = graph_module.graph.call_function(EDGE_CAST, (bias,), {"dtype": torch.int8})
                node.replace_input_with(bias, cast)
        return super().call(graph_module)


class Restore(ExportPass):
    def call(self, graph_module: GraphModule) -> PassResult:
        for node, cast in _biases(graph_module):
            if cast.target == EDGE_CAST and cast.kwargs["dtype"] == torch.int8:
                node.replace_input_with(cast, cast.all_input_nodes[0])
                graph_module.graph.erase_node(cast)
        graph_module.recompile()
        return PassResult(graph_module, True)
