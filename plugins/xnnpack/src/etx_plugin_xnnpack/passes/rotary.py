"""``xnnpack/rotary``: rotary positions as one product and one mean, in place of seven operators.

Models write ``x * cos + cat([-second_half, first_half]) * sin``. That multiplies each pair of values by a 2x2 matrix.
The matrices of a call are put into one table, which all layers share, and which also takes the scale of the queries.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import Builder, Editor, Match, Rule, make_pass, permutation, same_shape, same_size, shape
from etx_plugin_xnnpack.workarounds import means

aten = torch.ops.aten
# XNNPACK takes six axes, and a pair with its matrix needs four.
_MOST_OUTER_AXES = 2


def _pattern(x: Any, cos: Any, sin: Any, first: Any, second: Any) -> Any:
    turned = aten.cat.default([aten.neg.default(second), first], -1)
    return aten.add.Tensor(aten.mul.Tensor(x, cos), aten.mul.Tensor(turned, sin))


@make_pass
def run(editor: Editor) -> None:
    tables: dict[Any, Node] = {}
    Rule(_pattern, lambda match: _rewrite(match, tables), where=_is_rotary, check=_check)(editor)


def _is_rotary(match: Match) -> bool:
    x, factors = match["x"], (match["cos"], match["sin"])
    if not all(isinstance(item, Node) and shape(item) for item in (x, *factors)) or type(shape(x)[-1]) is not int:
        return False
    width = shape(x)[-1]
    halves = [_columns(match[name], x) for name in ("first", "second")]
    is_aligned = same_shape(*map(shape, factors)) and same_size(shape(factors[0])[-1], width)
    is_whole = width > 0 and width % 2 == 0 and same_shape(shape(x), shape(match.node))
    return is_whole and is_aligned and halves == [range(width // 2), range(width // 2, width)]


def _columns(part: Any, x: Node) -> range | None:
    """Return the columns of ``x`` that the slice ``part`` has, or None if it is no such slice."""
    if part.target is not aten.slice.Tensor or part.all_input_nodes != [x] or len(part.args) < 4:
        return None
    return range(shape(x)[-1])[slice(*part.args[2:])] if (part.args[1] + 1) % len(shape(x)) == 0 else None


def _check(match: Match) -> str | None:
    if any(match[name].meta["val"].dtype != torch.float32 for name in ("x", "cos", "sin")):
        return "it is not in float32"
    outer = [size for size in shape(match.node)[:-1] if not same_size(size, 1)]
    if len(outer) > _MOST_OUTER_AXES or sum(not isinstance(size, int) for size in outer) > 1:
        return "it has too many axes, or too many dynamic ones"
    return "--keep-on-cpu names it" if match.editor.context.keeps_on_cpu(match.node) else None


def _rewrite(match: Match, tables: dict[Any, Node]) -> Node:
    add, x, sizes = Builder(match.node, prefer_float=True), match["x"], shape(match.node)
    axes = [axis for axis in range(len(sizes) - 1) if not same_size(sizes[axis], 1)]
    # A transpose of the heads moves after the rotation, where it needs no reshape beside it.
    order, stored = permutation(x), axes
    if order and order[-1] == len(order) - 1:
        x, stored = x.args[0], sorted(axes, key=order.__getitem__)
    key = (match["cos"], match["sin"], len(sizes), *stored, _take_scale(match))
    if key not in tables:
        tables[key] = _table(match["cos"], match["sin"], len(sizes), stored, key[-1])
    pairs = add.reshape(x, [*((match.node, axis) for axis in stored), 1, 1, 2, sizes[-1] // 2])
    result = means.of_rows(add, add(aten.mul.Tensor, pairs, tables[key]))
    if stored != axes:
        result = add(aten.transpose.int, result, 0, 1)
    return add.reshape(result, [(match.node, axis) for axis in range(len(sizes))])


def _take_scale(match: Match) -> float:
    """Remove the number that the result is multiplied by after it has been reshaped, and return that, or 1."""
    node: Any = match.node
    while len(node.users) == 1:
        source, (node,) = node, node.users
        if node.target is aten.mul.Tensor and isinstance(node.args[1], float) and match.editor.may_change(node):
            scale = node.args[1]
            match.editor.replace(node, source)
            return scale
        if node.target not in (aten.reshape.default, aten.clone.default) and permutation(node) is None:
            break
    return 1.0


def _table(cos: Node, sin: Node, rank: int, axes: list[int], scale: float) -> Node:
    """Return the matrices, with ``axes`` of the rotated tensor before them. They are doubled, to undo the mean."""
    add, half = Builder(max(cos, sin).next, prefer_float=True), shape(cos)[-1] // 2
    (cos1, cos2), (sin1, sin2) = (
        [add(aten.slice.Tensor, item, len(shape(item)) - 1, start, start + half) for start in (0, half)]
        for item in (cos, sin)
    )
    table = add(aten.mul.Tensor, add(aten.cat.default, [cos1, add(aten.neg.default, sin1), sin2, cos2], -1), 2 * scale)
    sizes: list[Any] = [(cos, axis - rank) if rank - axis <= len(shape(cos)) else 1 for axis in sorted(axes)]
    table = add.reshape(table, [*sizes, 2, 1, 2, half])
    return table if axes == sorted(axes) else add(aten.transpose.int, table, 0, 1)
