"""``acme/tidy``: drop casts to the type that a tensor already has."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram


def tidy(program: ExportedProgram) -> ExportedProgram:
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.to.dtype):
        source = node.args[0]
        # With more arguments, it may have been asked for a copy.
        if len(node.args) == 2 and not node.kwargs and source.meta["val"].dtype == node.meta["val"].dtype:
            node.replace_all_uses_with(source)
            program.graph.erase_node(node)
    return program
