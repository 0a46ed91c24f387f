"""This module holds ExecuTorch's private names, what differs between its releases, and the phone tools' words.

The tests fail when a name moves. The words are those in the tools' source and in ExecuTorch's scripts.
"""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Collection
from typing import Any

from executorch.backends.transforms.decompose_sdpa import DecomposeScaledDotProductAttention
from executorch.exir import EdgeCompileConfig
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.dialects._ops import ops
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.operator_support import chain, create_op_support

edge = ops.edge

# From 1.6.0. Its builders can also refuse a node, where those of 1.5.1 take every node by name.
HAS_PASS_MANAGER = importlib.util.find_spec("executorch.backends.samsung._passes.enn_pass_manager") is not None

# In the listing of ``adb devices``: how one state starts, and what stands for an empty serial.
ADB_NO_PERMISSIONS = "no permissions"
ADB_NO_SERIAL = "(no serial number)"
# A key in the statistics of an enn_executor_runner that infers once before it counts --num_executions.
EXTRA_INFERENCE = "1st"


def farm_has_assigned(said: str) -> bool:
    """Read the answer to ``devicefarm-cli -C``."""
    return "assigned" in said.lower() and not re.search(r"waiting|(not[\s-]*|un)assigned", said, re.IGNORECASE)


class WithheldNodes:
    """Mixed into ``EnnPartitioner``, it keeps the nodes in ``withheld`` from its builders and its partitions.

    The partitioner makes its own operator support, stores it under this name, and then reads it back.
    """

    withheld: Collection[Node] = ()

    @property
    def op_support_checker(self) -> Any:
        return chain(create_op_support(lambda _, node: node not in self.withheld), self._support)

    @op_support_checker.setter
    def op_support_checker(self, support: Any) -> None:
        self._support = support

    @op_support_checker.deleter
    def op_support_checker(self) -> None:
        del self._support


def decompose_attention(model: GraphModule) -> None:
    """Decompose attention on ExecuTorch 1.5. The quantizers of later releases do that themselves."""
    if not HAS_PASS_MANAGER and any("scaled_dot_product" in str(node.target) for node in model.graph.nodes):
        DecomposeScaledDotProductAttention()(model)


def run_export_passes(program: ExportedProgram) -> ExportedProgram:
    if not HAS_PASS_MANAGER:
        return program
    from executorch.backends.samsung._passes.enn_pass_manager import EnnPassManager

    return EnnPassManager().transform_for_export_pass(program)


def edge_config() -> EdgeCompileConfig:
    """Return the Edge configuration for ENN. ENN's own needs the SDK, and adds only a list of valid operators."""
    return EdgeCompileConfig(_skip_dim_order=True, _check_ir_validity=False)


def first_plan(program: bytes) -> Any:
    return deserialize_pte_binary(program).program.execution_plan[0]
