"""``samsung/expand-alpha``: ``add(x, y, alpha=a)`` as ``add(x, y * a)``, and the same for ``sub``.

ExecuTorch 1.5.1 hands ENN the operator without its alpha, and 1.6.0 leaves it to the CPU.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx

aten = torch.ops.aten
_SCALED = {aten.add, aten.add_, aten.sub, aten.sub_, aten.subtract}


def run(program: ExportedProgram, context: etx.Context) -> ExportedProgram:
    for node in list(program.graph.nodes):
        operator = getattr(node.target, "overloadpacket", None)
        alpha: Any = node.kwargs.get("alpha", node.args[2] if len(node.args) > 2 else 1)
        if (operator not in _SCALED and operator is not aten.rsub) or alpha == 1:
            continue
        arguments, scaled = list(node.args[:2]), 0 if operator is aten.rsub else 1
        if isinstance(arguments[scaled], Node):
            with program.graph.inserting_before(node):
                arguments[scaled] = program.graph.call_function(aten.mul.Tensor, (arguments[scaled], alpha))
        else:
            arguments[scaled] *= alpha
        node.args, node.kwargs = tuple(arguments), {}
    return program
