"""Private ExecuTorch names, and what differs between its releases. ``test_samsung_compat.py`` fails when one moves."""

from __future__ import annotations

import importlib.util
from typing import Any

from executorch.backends.transforms.decompose_sdpa import DecomposeScaledDotProductAttention
from executorch.exir import EdgeCompileConfig
from executorch.exir._serialize._program import deserialize_pte_binary
from torch.export import ExportedProgram
from torch.fx import GraphModule

# From 1.6.0. Its builders can also refuse a node, where those of 1.5.1 take every node by name.
HAS_PASS_MANAGER = importlib.util.find_spec("executorch.backends.samsung._passes.enn_pass_manager") is not None


def decompose_attention(model: GraphModule) -> None:
    """Later quantizers do it themselves."""
    if not HAS_PASS_MANAGER and any("scaled_dot_product" in str(node.target) for node in model.graph.nodes):
        DecomposeScaledDotProductAttention()(model)


def run_export_passes(program: ExportedProgram) -> ExportedProgram:
    if not HAS_PASS_MANAGER:
        return program
    from executorch.backends.samsung._passes.enn_pass_manager import EnnPassManager

    return EnnPassManager().transform_for_export_pass(program)


def edge_config() -> EdgeCompileConfig:
    """ENN's own cannot be imported without the SDK. Beyond this, it only says which operators are valid."""
    return EdgeCompileConfig(_skip_dim_order=True, _check_ir_validity=False)


def first_plan(program: bytes) -> Any:
    return deserialize_pte_binary(program).program.execution_plan[0]
