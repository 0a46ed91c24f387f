"""``xnnpack/embeddings``: embedding tables as int8, with a scale for each row.

The lookup is written in portable operators, so the program needs no quantized kernel for it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx_plugin_xnnpack.builder import Builder
from etx_plugin_xnnpack.constants import Constants

aten = torch.ops.aten
# Below this, there is nothing to save. A table of a few rows, such as token types, is also added to every token.
_FEWEST_ROWS, _FEWEST_COLUMNS = 16, 8


def run(program: ExportedProgram, context: etx.Context) -> ExportedProgram:
    if not getattr(context.options, "quantize_embeddings", True):
        return program
    constants = Constants(program)
    for table, values in list(constants.items()):
        lookups = [user for user in table.users if user.target is aten.embedding.default and user.args[0] is table]
        if any(map(context.keeps_float, lookups)):
            continue
        if not lookups or values.dtype != torch.float32 or not values.isfinite().all():
            continue
        # A table that something else reads in float would then be stored twice.
        if values.shape[0] < _FEWEST_ROWS or values.shape[1] < _FEWEST_COLUMNS or len(lookups) < len(table.users):
            continue
        codes, scales = _of_a_tied_linear(program, constants, values) or _quantized(values)
        stored = constants.add(f"{table.name}_codes", codes, lookups[0])
        factors = constants.add(f"{table.name}_scales", scales, lookups[0])
        for lookup in lookups:
            add = Builder(lookup)
            rows = add(aten._to_copy.default, add(aten.embedding.default, stored, lookup.args[1]), dtype=torch.float32)
            lookup.replace_all_uses_with(
                add(aten.mul.Tensor, rows, add(aten.embedding.default, factors, lookup.args[1]))
            )
            program.graph.erase_node(lookup)
    constants.sweep()
    return program


def _quantized(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = (values.abs().amax(1, keepdim=True) / 127).clamp_min(torch.finfo(torch.float32).tiny)
    return (values / scales).round().to(torch.int8), scales


def _of_a_tied_linear(
    program: ExportedProgram, constants: Constants, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The codes of an output layer that shares this table. If both have the same bytes, they are stored once."""
    node: Node
    for node in program.graph.nodes:
        if str(node.target) == "quantized_decomposed.dequantize_per_channel.default" and node.args[3:6] == (
            0,
            -127,
            127,
        ):
            found: Any = [constants.get(source) for source in node.args[:2]]
            if all(item is not None for item in found) and found[0].shape == values.shape:
                codes, scales = found[0], found[1].float()[:, None]
                if ((codes * scales - values).abs() <= 0.51 * scales).all():
                    return codes.clone(), scales
    return None
