"""What XNNPACK does in float16, and ExecuTorch does not ask of it: GELU, and a convolution's weights."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from executorch.backends.xnnpack.partition.config.generic_node_configs import GeluConfig
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import arguments


class Config(GeluConfig):
    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        is_exact = node.kwargs.get("approximate", "none") == "none"
        return self.check_common_constraints(node, ep) if is_exact else super().check_constraints(node, ep)


class Visitor(NodeVisitor):
    """Over ExecuTorch's own, which stores them in float32, as XNNPACK needs for a transposed one."""

    target = "aten.convolution.default"

    def define_node(self, node: Node, *rest: Any) -> None:
        self._is_half = all(item.meta["val"].dtype == torch.float16 for item in node.all_input_nodes)
        self._is_half &= node.all_input_nodes[1].op == "placeholder" and not arguments(node)["transposed"]
        super().define_node(node, *rest)

    def define_tensor(self, *given: Any, force_fp32: bool = False, **settings: Any) -> None:
        super().define_tensor(*given, force_fp32=force_fp32 and not self._is_half, **settings)
