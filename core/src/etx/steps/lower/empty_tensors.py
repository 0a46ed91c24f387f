"""Replace ``empty`` operators with ``zeros`` where the Edge dialect cannot represent them.

In ExecuTorch 1.5, ``empty`` would fix a dynamic axis, and ``empty_like`` becomes an operator that has no kernel.
"""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx.node import Target

from etx.graph.nodes import calls, shape

aten = torch.ops.aten
_ZEROS: dict[Target, Target] = {
    aten.empty.memory_format: aten.zeros.default,
    aten.new_empty.default: aten.new_zeros.default,
    aten.empty_like.default: aten.zeros_like.default,
}


def replace_with_zeros(program: ExportedProgram) -> None:
    """Replace each ``empty_like``, and each ``empty`` or ``new_empty`` of a dynamic size, in place."""
    found = [node for node in calls(program.graph_module) if node.target in _ZEROS]
    for node in found:
        if node.target is not aten.empty_like.default and all(isinstance(size, int) for size in shape(node)):
            continue
        node.target = _ZEROS[node.target]
        node.kwargs = {key: value for key, value in node.kwargs.items() if key != "memory_format"}
    for module in {node.graph.owning_module for node in found}:
        module.recompile()  # type: ignore[union-attr]
