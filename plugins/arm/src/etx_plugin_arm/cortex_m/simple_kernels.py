"""Keep the kernels that have no weights away from arguments that their Python forms take and the device does not.

Verification runs those forms, and so cannot see these faults.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from etx.graph import Match, Rule, shape
from etx_plugin_arm import _compat

edge, kernels = _compat.edge.aten, _compat.edge.cortex_m
_PORTABLE: dict[Any, Any] = {
    kernels.maximum.default: edge.maximum.default,
    kernels.minimum.default: edge.minimum.default,
    kernels.transpose.default: edge.permute_copy.default,
}
# Helium gathers from eight rows at once, by offsets of 16 bits.
_LONGEST_ROW = (2**16 - 1) // 7
# With this shift, any product but zero is already outside int8. A larger one could overflow int32, and change its sign.
_LARGEST_SHIFT = 9


def _portable(match: Match) -> Node:
    return match.add(_PORTABLE[match.node.target], *match.arguments.values())


def _is_a_faulty_comparison(match: Match) -> bool:
    """The kernel takes only int8 with up to four axes, and gets some broadcasts wrong."""
    is_plain = match.node.meta["val"].dtype == torch.int8 and len(shape(match.node)) <= 4
    return not is_plain or shape(match["self"]) != shape(match["other"])


def _is_a_faulty_transposition(match: Match) -> bool:
    """Its function for the last two axes swaps them whatever the order says."""
    sizes, order = shape(match["input"]), list(match["perm"])
    if not 1 <= len(sizes) <= 4 or match.node.meta["val"].dtype != torch.int8:
        return True
    has_own_function = len(sizes) == 2 or (len(sizes) == 4 and order[:2] == [0, 1])
    return has_own_function and (order == sorted(order) or max(sizes[-2:]) > _LONGEST_ROW)


def _cut_afterwards(match: Match) -> Node:
    """Negative padding would have the kernel write outside its result."""
    x, before, after, value = match.arguments.values()
    grown = [[max(size, 0) for size in side] for side in (before, after)]
    result = match.add(match.node.target, x, *grown, value) if any(map(any, grown)) else x
    for axis, first, last in zip(_compat.axes_of_padding(x), before, after, strict=True):
        if min(first, last) < 0:
            start = max(-first, 0)
            result = match.add(edge.slice_copy.Tensor, result, axis, start, start + shape(match.node)[axis])
    return result


def _along_the_last_axis(match: Match) -> Node:
    """The quantizer also takes a softmax over the channels of a single pixel, and the kernel refuses any such axis."""
    add, (x, axis, *rest) = match.add, match.arguments.values()
    sizes, axis = list(shape(x)), axis % len(shape(x))
    outer, inner = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])

    def swapped(node: Node) -> Node:
        count, rows, columns = shape(node)
        if 1 in (rows, columns):
            return add(edge.view_copy.default, node, [count, columns, rows])
        return add(kernels.transpose.default, node, [0, 2, 1])

    rows = swapped(add(edge.view_copy.default, x, [outer, sizes[axis], inner]))
    return add(edge.view_copy.default, swapped(add(match.node.target, rows, 2, *rest)), sizes)


def _with_the_largest_shift(match: Match) -> Node:
    return match.add(match.node.target, *{**match.arguments, "output_shift": _LARGEST_SHIFT}.values())


RULES = [
    Rule([kernels.maximum.default, kernels.minimum.default], _portable, where=_is_a_faulty_comparison),
    Rule(kernels.transpose.default, _portable, where=_is_a_faulty_transposition),
    Rule(kernels.pad.default, _cut_afterwards, where=lambda match: min(*match["pre_pad"], *match["post_pad"]) < 0),
    Rule(
        kernels.softmax.default,
        _along_the_last_axis,
        where=lambda match: (match["dim"] + 1) % len(shape(match.node)),
    ),
    Rule(
        kernels.quantized_mul.default,
        _with_the_largest_shift,
        where=lambda match: match["output_shift"] > _LARGEST_SHIFT,
    ),
]
