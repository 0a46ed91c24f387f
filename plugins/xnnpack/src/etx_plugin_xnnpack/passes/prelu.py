"""``xnnpack/prelu``: PReLU on anything but an image, in plain arithmetic. ExecuTorch takes it, and then fails."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram

import etx
from etx_plugin_xnnpack.builder import Builder, shape

aten = torch.ops.aten


def run(program: ExportedProgram, context: etx.Context) -> ExportedProgram:
    for node in program.graph.find_nodes(op="call_function", target=aten.prelu.default):
        x, slopes = node.args
        rank, add = len(shape(x)), Builder(node, keep_float=True)
        if rank == 4:
            continue
        slopes = add(aten.reshape.default, slopes, [-1, *[1] * (rank - 2)] if rank else [])
        below = add(aten.mul.Tensor, add(aten.relu.default, add(aten.neg.default, x)), slopes)
        node.replace_all_uses_with(add(aten.sub.Tensor, add(aten.relu.default, x), below))
        program.graph.erase_node(node)
    return program
