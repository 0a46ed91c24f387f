"""``xnnpack/embeddings``: embedding tables as int8, with a scale for each row.

The lookup is written in portable operators, so the program needs no quantized kernel for it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Editor,
    make_pass,
    op_name,
)

aten = torch.ops.aten
# Below this, there is nothing to save. A table of a few rows, such as token types, is also added to every token.
_FEWEST_ROWS, _FEWEST_COLUMNS = 16, 8


def _quantize_tables(editor: Editor) -> None:
    constants = editor.constants
    if not getattr(editor.context.options, "quantize_embeddings", True):
        return
    for table, values in list(constants.items()):
        lookups = [user for user in table.users if user.target is aten.embedding.default and user.args[0] is table]
        if not lookups or values.shape[0] < _FEWEST_ROWS or values.shape[1] < _FEWEST_COLUMNS:
            continue
        if any(map(editor.context.keeps_float, lookups)):
            editor.decline(lookups[0], "--keep-float names it")
        elif values.dtype != torch.float32 or not values.isfinite().all():
            editor.decline(lookups[0], "its table is not of finite float32 values")
        elif len(lookups) < len(table.users):
            editor.decline(lookups[0], "its table is also read in float, and would be stored twice")
        else:
            codes, scales = _of_a_tied_linear(editor, values) or _quantized(values)
            stored, factors = constants.add(f"{table.name}_codes", codes), constants.add(f"{table.name}_scales", scales)
            for lookup in lookups:
                add, indices = Builder(lookup), lookup.args[1]
                rows = add(aten._to_copy.default, add(aten.embedding.default, stored, indices), dtype=torch.float32)
                editor.replace(lookup, add(aten.mul.Tensor, rows, add(aten.embedding.default, factors, indices)))


run = make_pass(_quantize_tables, functional=False)


def _quantized(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = (values.abs().amax(1, keepdim=True) / 127).clamp_min(torch.finfo(torch.float32).tiny)
    return (values / scales).round().to(torch.int8), scales


def _of_a_tied_linear(editor: Editor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The codes of an output layer that shares this table. If both have the same bytes, they are stored once."""
    node: Node
    for node in editor.graph.nodes:
        if op_name(node) == "quantized_decomposed.dequantize_per_channel.default" and node.args[3:6] == (0, -127, 127):
            found: Any = [editor.constants.get(source) for source in node.args[:2]]
            if all(item is not None for item in found) and found[0].shape == values.shape:
                codes, scales = found[0], found[1].float()[:, None]
                if ((codes * scales - values).abs() <= 0.51 * scales).all():
                    return codes.clone(), scales
    return None
