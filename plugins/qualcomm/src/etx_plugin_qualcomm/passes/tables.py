"""``qualcomm/tables``: divide each row of an embedding table by its largest magnitude, and look that up too.

The NPU gives a table one scale. A few rows are usually far larger than the rest, which would be left with few steps.
"""

from __future__ import annotations

import functools

import torch
from torch.fx import Node

from etx.graph import Editor, Match, Rule, make_pass, shape
from etx_plugin_qualcomm.quantization.quantizer import is_large_table

aten = torch.ops.aten


def _rewrite(editor: Editor) -> None:
    constants = editor.constants

    @functools.cache
    def factored(table: Node) -> tuple[Node, Node]:
        sizes = constants[table].abs().amax(1, keepdim=True)
        rows = constants.add(table.name, constants[table] / sizes.clamp_min(torch.finfo(torch.float32).tiny))
        return rows, constants.add(f"{table.name}_sizes", sizes, is_weight=False)

    def is_large(match: Match) -> bool:
        table = constants.get(match["weight"])
        is_float = table is not None and table.dtype == torch.float32 and bool(table.isfinite().all())
        return is_float and is_large_table(shape(match["weight"]))

    def rewrite(match: Match) -> Node:
        return match.add(
            aten.mul.Tensor,
            *(match.add(aten.embedding.default, part, match["indices"]) for part in factored(match["weight"])),
        )

    def check(match: Match) -> str | None:
        return "it is kept in float" if editor.context.keeps_float(match.node) else None

    Rule(aten.embedding.default, rewrite, where=is_large, check=check)(editor)


run = make_pass(_rewrite)
