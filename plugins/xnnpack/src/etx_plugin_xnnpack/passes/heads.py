"""``xnnpack/heads``: arithmetic between two transposes that undo each other, done without them.

A transformer moves its heads before the length, applies norms and rotary positions, and a cache wants them back.
Splits become slices, which XNNPACK takes.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Editor,
    Match,
    Rule,
    arguments,
    is_pointwise,
    is_tensor,
    make_pass,
    permutation,
    same_size,
    shape,
)

aten = torch.ops.aten
_ALONG_AN_AXIS = (aten.slice.Tensor, aten.cat.default, aten.mean.dim)


def _as_slices(match: Match) -> None:
    sizes = [part.shape[match["dim"]] for part in match.node.meta["val"]]
    ends = [0, *itertools.accumulate(sizes)]
    for user in list(match.node.users):
        index: Any = user.args[1]
        axis = match["dim"] % len(shape(user))
        match.editor.replace(user, match.add(aten.slice.Tensor, match["self"], axis, *ends[index : index + 2]))


def _is_static_split(match: Match) -> bool:
    parts = match.node.meta["val"]
    is_known = all(isinstance(part.shape[match["dim"]], int) and part.dtype == torch.float32 for part in parts)
    return is_known and all(user.target is operator.getitem and user.args[1] >= 0 for user in match.node.users)  # type: ignore[operator]


def _cancel_transposes(editor: Editor) -> None:
    reshaped: dict[tuple[Node, tuple[int, ...]], Node] = {}
    for node in list(editor.graph.nodes):
        order, between = permutation(node), dict[Node, None]()
        if not order or not node.users or not _undoes(node.all_input_nodes[0], order, between, editor):
            continue
        inner = [other for other in between if _is_arithmetic(other, order)]
        has_transpose = any(permutation(other) for other in between)
        if inner and has_transpose and all({*between, node}.issuperset(other.users) for other in inner):
            moved: dict[Node, Node] = {}
            for other in between:
                if other in inner:
                    moved[other] = _moved(Builder(other), other, order, moved)
                elif _is_inverse(other, order):
                    moved[other] = other.all_input_nodes[0]
                else:
                    key = other, tuple(order)
                    moved[other] = reshaped[key] = reshaped.get(key) or _reshaped(other, order)
            editor.replace(node, moved[node.all_input_nodes[0]])


run = make_pass(
    Rule([aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default], _as_slices, where=_is_static_split),
    _cancel_transposes,
)


def _undoes(node: Node, order: list[int], between: dict[Node, None], editor: Editor) -> bool:
    """Whether ``node`` can be had in ``order`` at no cost. ``between`` gets all that this takes, sources first."""
    if node in between:
        return True
    if _is_arithmetic(node, order):
        sources = [source for source in node.all_input_nodes if is_tensor(source)]
        is_free = len(between) < 64 and all(_undoes(source, order, between, editor) for source in sources)
        is_free = is_free and editor.may_change(node)
    else:
        is_free = _is_inverse(node, order) or _is_only_reshaped(node, order)
    between[node] = None
    return is_free


def _is_inverse(node: Node, order: list[int]) -> bool:
    earlier = permutation(node)
    return earlier is not None and len(earlier) == len(order) and [earlier[axis] for axis in order] == sorted(order)


def _is_arithmetic(node: Node, order: list[int]) -> bool:
    if node.op != "call_function" or len(shape(node)) != len(order) or not _follows_a_transpose(node, order, 12):
        return False
    return is_pointwise(node) or (node.target in _ALONG_AN_AXIS and arguments(node).get("keepdim", True))


def _follows_a_transpose(node: Node, order: list[int], depth: int) -> bool:
    if _is_inverse(node, order):
        return True
    passes = depth > 0 and (is_pointwise(node) or node.target in _ALONG_AN_AXIS)
    return passes and any(_follows_a_transpose(source, order, depth - 1) for source in node.all_input_nodes)


def _padded(node: Node, order: Sequence[int]) -> list[Any]:
    return [*[1] * (len(order) - len(shape(node))), *shape(node)]


def _is_only_reshaped(node: Node, order: list[int]) -> bool:
    """As the cosines are, which all heads share."""
    sizes = _padded(node, order)
    axes = [axis for axis in order if not same_size(sizes[axis], 1)]
    return axes == sorted(axes) and sum(not isinstance(size, int) for size in sizes) <= 1


def _reshaped(node: Node, order: list[int]) -> Node:
    sizes = _padded(node, order)
    if all(axis == place or same_size(sizes[axis], 1) for place, axis in enumerate(order)):
        return node
    first = min(user for user in node.users)
    return Builder(first).reshape(node, [sizes[axis] if isinstance(sizes[axis], int) else -1 for axis in order])


def _moved(add: Builder, node: Node, order: list[int], moved: dict[Node, Node]) -> Node:
    if is_pointwise(node):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: moved.get(source, source))
        return add(node.target, *args, **kwargs)
    given = dict(torch.fx.map_arg(arguments(node), lambda source: moved.get(source, source)))
    if node.target is aten.mean.dim:
        axes = [order.index(axis % len(order)) - len(order) for axis in given["dim"] or range(len(order))]
        return add(aten.mean.dim, given["self"], axes, True, **node.kwargs)
    return add(node.target, *(given | {"dim": order.index(given["dim"] % len(order))}).values())
