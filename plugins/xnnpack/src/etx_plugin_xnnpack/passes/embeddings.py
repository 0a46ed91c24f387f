"""``xnnpack/embeddings``: embedding tables as int8, with a scale for each row.

The lookup is written in portable operators, so the program needs no quantized kernel for it. A table that is also an
output layer's weight gets the very bytes that XNNPACK has for that layer, and so is stored once.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Editor,
    arguments,
    make_pass,
    op_name,
)
from etx_plugin_xnnpack import _compat

aten = torch.ops.aten
# Below this, there is nothing to save. A table of a few rows, such as token types, is also added to every token.
_FEWEST_ROWS, _FEWEST_COLUMNS = 16, 8
# A large table is worked through in blocks of this many rows, to spare memory.
_BLOCK = 4096


@dataclass(frozen=True)
class _Table:
    """int8 codes with a scale for each row; or two int4 codes in a uint8, with a scale for each group."""

    codes: torch.Tensor
    scales: torch.Tensor


def _quantize_tables(editor: Editor) -> None:
    constants = editor.constants
    if editor.context.came_quantized or not getattr(editor.context.options, "quantize_embeddings", True):
        return
    # Another method may have the same table, as a translator's encoder does.
    known = editor.context.state.setdefault("xnnpack/tables", {})
    for table, values in list(constants.items()):
        lookups = [user for user in table.users if user.target is aten.embedding.default and user.args[0] is table]
        if (
            not lookups
            or values.dtype == torch.uint8
            or len(values) < _FEWEST_ROWS
            or values.shape[1] < _FEWEST_COLUMNS
        ):
            continue
        if any(map(editor.context.keeps_float, lookups)):
            editor.decline(lookups[0], "--keep-float names it")
        elif values.dtype != torch.float32 or not all(block.isfinite().all() for block in values.split(_BLOCK)):
            editor.decline(lookups[0], "its table is not of finite float32 values")
        elif len(lookups) < len(table.users):
            editor.decline(lookups[0], "its table is also read in float, and would be stored twice")
        else:
            key = values.shape, hashlib.sha256(values.contiguous().numpy().data).digest()
            found = known[key] = _of_a_tied_linear(editor, values) or known.get(key) or _quantized(values)
            codes = constants.add(f"{table.name}_codes", found.codes)
            scales = constants.add(f"{table.name}_scales", found.scales, is_weight=False)
            for lookup in lookups:
                look_up = _in_groups if found.codes.dtype == torch.uint8 else _in_rows
                editor.replace(lookup, look_up(Builder(lookup), codes, scales, lookup.args[1]))


run = make_pass(_quantize_tables, functional=False)


def _rows(add: Builder, table: Node, indices: Any) -> Node:
    rows = add(aten.embedding.default, table, indices)
    return rows if table.meta["val"].dtype == torch.float32 else add(_compat.ATEN_CAST, rows, dtype=torch.float32)


def _in_rows(add: Builder, codes: Node, scales: Node, indices: Any) -> Node:
    return add(aten.mul.Tensor, _rows(add, codes, indices), _rows(add, scales, indices))


def _in_groups(add: Builder, codes: Node, scales: Node, indices: Any) -> Node:
    pairs, factors = _rows(add, codes, indices), _rows(add, scales, indices)
    width, groups = 2 * codes.meta["val"].shape[1], scales.meta["val"].shape[1]
    places: list[Any] = [(pairs, axis) for axis in range(indices.meta["val"].dim())]
    pairs = add.reshape(pairs, [-1, width // 2, 1])
    high = add(aten.floor.default, add(aten.mul.Tensor, pairs, 1 / 16))
    both = add(aten.cat.default, [add(aten.sub.Tensor, pairs, add(aten.mul.Tensor, high, 16.0)), high], 2)
    centred = add(aten.sub.Tensor, add.reshape(both, [-1, groups, width // groups]), 8.0)
    return add.reshape(add(aten.mul.Tensor, centred, add.reshape(factors, [-1, groups, 1])), [*places, width])


def _quantized(values: torch.Tensor) -> _Table:
    scales = (torch.maximum(values.amax(1), -values.amin(1))[:, None] / 127).clamp_min(torch.finfo(torch.float32).tiny)
    blocks = zip(values.split(_BLOCK), scales.split(_BLOCK), strict=True)
    return _Table(torch.cat([(block / steps).round().to(torch.int8) for block, steps in blocks]), scales)


def _of_a_tied_linear(editor: Editor, values: torch.Tensor) -> _Table | None:
    """The integers of an output layer that shares this table."""
    node: Node
    for node in list(editor.graph.nodes):
        given, name = arguments(node), op_name(node)
        is_grouped = name == "torchao.dequantize_affine.default" and given["quant_min"] == -8
        if not is_grouped and (
            name != "quantized_decomposed.dequantize_per_channel.default" or node.args[3:6] != (0, -127, 127)
        ):
            continue
        codes, scales = (editor.constants.get(given[key]) for key in ("input", "scale" if is_grouped else "scales"))
        if codes is None or scales is None or codes.shape != values.shape or scales.numel() % len(values):
            continue
        scales = scales.float().reshape(len(values), -1)
        if not all(map(_are_rounded, codes.split(_BLOCK), scales.split(_BLOCK), values.split(_BLOCK))):
            continue
        if not is_grouped:
            return _Table(codes.clone(), scales)
        if getattr(editor.context.options, "tied_bits", 8) == 8:
            return _widened(editor, node, _quantized(values))
        nibbles = (codes + 8).view(torch.uint8)
        return _Table(nibbles[:, 1::2] << 4 | nibbles[:, ::2], scales.bfloat16())
    return None


def _are_rounded(codes: torch.Tensor, scales: torch.Tensor, values: torch.Tensor) -> bool:
    codes, values = (item.reshape(*scales.shape, -1) for item in (codes, values))
    return bool(((codes * scales[..., None] - values).abs() <= 0.51 * scales[..., None]).all())


def _widened(editor: Editor, node: Node, table: _Table) -> _Table:
    """Give an int4 layer the table's int8 codes."""
    zeros = torch.zeros_like(table.scales, dtype=torch.int8)
    codes, scales, zero_points = (editor.constants.add(node.name, x) for x in (table.codes, table.scales, zeros))
    block = [1, table.codes.shape[1]]
    editor.replace(node, Builder(node)(node.target, codes, block, scales, zero_points, torch.int8, -128, 127))
    return table
