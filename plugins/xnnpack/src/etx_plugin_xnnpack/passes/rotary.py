"""``xnnpack/rotary``: the shuffle in rotary positions as one small matrix product.

It moves a head's values and changes the sign of half of them, by slices, a negation and a join. For one token, each of
those costs more to set up than to run, and XNNPACK takes no slice with a step.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import Editor, Match, Rule, arguments, make_pass, shape

aten = torch.ops.aten
# For a wider head, reading the matrix takes longer than the operators that it saves, unless they are the CPU's.
_WIDEST, _WIDEST_INTERLEAVED = 64, 256

# A tensor, and the matrix that picks values along its last axis.
Shuffle = tuple[Node, torch.Tensor]


@make_pass
def run(editor: Editor) -> None:
    stored: dict[bytes, Node] = {}

    def rewrite(match: Match) -> Node:
        source, matrix = _shuffle(match.node)  # type: ignore[misc]
        if (key := repr(matrix.shape).encode() + matrix.numpy().tobytes()) not in stored:
            stored[key] = editor.constants.add("rotation", matrix, is_weight=False)
        return match.add(aten.linear.default, source, stored[key])

    Rule([aten.cat.default, aten.flatten.using_ints, aten.reshape.default], rewrite, where=_is_rotary)(editor)


def _is_rotary(match: Match) -> bool:
    """The shuffled and the plain values are each multiplied, and then added. A zero of the matrix would spread Inf."""
    node, widest = match.node, _WIDEST if match.node.target is aten.cat.default else _WIDEST_INTERLEAVED
    product, *others = node.users
    if others or product.target is not aten.mul.Tensor or node.meta["val"].dtype != torch.float32:
        return False
    if (
        len(shape(node)) < 2
        or not isinstance(shape(node)[-1], int)
        or shape(node)[-1] > widest
        or not (found := _shuffle(node))
    ):
        return False
    partners = (user for user in found[0].users if user.target is aten.mul.Tensor)
    return any(user.target is aten.add.Tensor and user in product.users for other in partners for user in other.users)


def _shuffle(node: Node) -> Shuffle | None:
    parts: Any = node.args[0]
    is_join = node.target is aten.cat.default
    if not is_join:
        if parts.target is not aten.stack.default or len(shape(parts)) != len(shape(node)) + 1:
            return None
        if not all(isinstance(size, int) for size in shape(parts)[-2:]) or str(shape(parts)[:-2]) != str(
            shape(node)[:-1]
        ):
            return None
        node, parts = parts, parts.args[0]
    found = [_part(part) for part in parts]
    if arguments(node)["dim"] not in (-1, len(shape(node)) - 1) or len({item and item[0] for item in found}) > 1:
        return None
    if (first := found[0]) is None:
        return None
    matrices = [item[1] for item in found if item]
    return first[0], torch.cat(matrices) if is_join else torch.stack(matrices, 1).flatten(0, 1)


def _part(node: Any) -> Shuffle | None:
    sign, node = (-1, node.args[0]) if node.target is aten.neg.default else (1, node)
    if node.target is not aten.slice.Tensor or len(node.all_input_nodes) > 1:
        return None
    given = arguments(node)
    width = shape(given["self"])[-1]
    if given["dim"] not in (-1, len(shape(node)) - 1) or not isinstance(width, int) or width > _WIDEST_INTERLEAVED:
        return None
    return given["self"], sign * torch.eye(width)[given["start"] : given["end"] : given["step"]]
