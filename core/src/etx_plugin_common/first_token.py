"""``common/first-token``: if only one position of a result is read, compute only that position.

A classifier reads the first token of its last layer, and a language model's sampler reads the last token. Apart from
its keys and values, that layer is then needed for only one token.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Editor,
    arguments,
    is_pointwise,
    is_tensor,
    make_pass,
    op_name,
    permutation,
    same_size,
    shape,
)

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default

_DEQUANTIZE = "torchao.dequantize_affine.default"
# A dimension, counted from the end, and an index into it.
Position = tuple[int, int]


@make_pass
def run(editor: Editor) -> None:
    graph = editor.graph
    # Walk backwards. ``wanted`` holds the nodes of which one position is enough, and ``needs`` holds the positions that
    # each reader then needs of its inputs.
    wanted: dict[Node, Position] = {}
    needs: dict[Node, dict[Node, Position]] = {}
    layer_of = {step: node for node in graph.nodes for step in _quantization_nodes(node)}
    for node in reversed(graph.nodes):
        asked = {needs.get(layer_of.get(user, user), {}).get(node) for user in node.users}
        if len(asked) == 1 and (position := asked.pop()) and (sources := _needed_inputs(node, position)) is not None:
            wanted[node], needs[node] = position, sources
        elif (position := _selected_position(node)) is not None and editor.may_change(node):
            needs[node] = {node.all_input_nodes[0]: position}
    if not any(node.target is aten.linear.default for node in wanted):
        return
    narrow: dict[tuple[Node, Position], Node] = {}
    for node in [node for node in graph.nodes if node in needs]:
        add = Builder(node)
        for source, (axis, index) in needs[node].items():
            if node in wanted and (source, (axis, index)) not in narrow:
                end = None if index == -1 else index + 1
                narrow[source, (axis, index)] = add(aten.slice.Tensor, source, axis + len(shape(source)), index, end)
        given = {source: narrow.get((source, position)) for source, position in needs[node].items()}
        if node in wanted:
            narrow[node, wanted[node]] = _narrow(add, node, wanted[node], given)
        elif (source := node.all_input_nodes[0]) in wanted:
            node.args = (given[source], node.args[1], *((0,) if node.target is aten.select.int else (0, 1)))


def _selected_position(node: Node) -> Position | None:
    """Return the position that the node selects, or None if it does not select a single one."""
    if node.target not in (aten.select.int, aten.slice.Tensor) or len(node.all_input_nodes) > 1 or len(node.args) < 3:
        return None
    axis: Any
    index: Any
    source, (axis, index) = shape(node.all_input_nodes[0]), node.args[1:3]
    if same_size(source[axis], 1) or (node.target is aten.slice.Tensor and not same_size(shape(node)[axis], 1)):
        return None
    index = index or 0
    if isinstance(source[axis], int):
        index = max(index + source[axis], 0) if index < 0 else index
        index = -1 if index == source[axis] - 1 else index
    return axis % len(source) - len(source), index


def _quantization_nodes(node: Node) -> list[Node]:
    """Return, in order, the nodes with which torchao quantizes each row of a linear's input.

    They move with the linear.
    """
    if node.target is not aten.linear.default or op_name(last := node.all_input_nodes[0]) != _DEQUANTIZE:
        return []
    quantize, *parts = last.all_input_nodes
    is_per_row = math.prod(arguments(last)["block_size"][:-1]) == 1
    if not is_per_row or any(part.target is not operator.getitem for part in parts) or len(last.users) > 1:
        return []
    return [parts[0].all_input_nodes[0], *parts, quantize, last]


def _needed_inputs(node: Node, position: Position) -> dict[Node, Position] | None:
    """Return the inputs of which one position is enough to compute ``position`` of ``node``.

    The other inputs are needed whole. The result is None if the node cannot be narrowed.
    """
    if node.op != "call_function" or not is_tensor(node):
        return None
    axis, index = position
    first: Any = node.args[0] if node.args else None
    if is_pointwise(node):
        return {source: position for source in node.all_input_nodes if _varies(source, axis)}
    if node.target in (aten.linear.default, aten.layer_norm.default, aten.rms_norm.default):
        given = arguments(node)
        is_plain = len(shape(given["weight"])) == 2 if node.target is aten.linear.default else True
        is_once = list(given.values()).count(first) == 1
        if steps := _quantization_nodes(node):
            first = steps[0].args[0]
        elif "dequantize" in op_name(first):  # A slice after it would separate the layer from its integers.
            return None
        return {first: position} if axis < -len(given.get("normalized_shape", [0])) and is_plain and is_once else None
    if node.target is aten.mean.dim and axis < -1 and node.args[1:] == ([-1], True):
        return {first: position}
    if (order := permutation(node)) is not None:
        return {first: (order[axis] - len(order), index)}
    if node.target is aten.reshape.default:
        sizes, before = shape(node), shape(first)
        if sum(not isinstance(size, int) for other, size in enumerate(sizes, -len(sizes)) if other != axis) > 1:
            return None
        for other in range(-len(before), 0):
            if same_size(before[other], sizes[axis]) and same_size(math.prod(before[:other]), math.prod(sizes[:axis])):
                return {first: (other, index)}
    if node.target is _ATTENTION and axis == -2:
        given = arguments(node)
        mask, is_square = given["attn_mask"], same_size(shape(first)[-2], shape(given["key"])[-2])
        if given["is_causal"] and not (index == 0 or (index == -1 and is_square)):
            return None
        if first not in (given["key"], given["value"]) and mask not in (given["key"], given["value"]):
            return {source: position for source in (first, mask) if source is not None and _varies(source, axis)}
    return None


def _varies(node: Node, axis: int) -> bool:
    return is_tensor(node) and len(shape(node)) >= -axis and not same_size(shape(node)[axis], 1)


def _narrow(add: Builder, node: Node, position: Position, sources: dict[Node, Any]) -> Node:
    """Insert a copy of the node that computes only ``position``, and return it."""
    axis, index = position
    for step in (*_quantization_nodes(node), node):
        args, kwargs = torch.fx.map_arg((step.args, step.kwargs), lambda source: sources.get(source, source))
        if step is not node:
            sources[step] = add(step.target, *args, **kwargs)
    if node.target is aten.reshape.default:
        sizes = [size if isinstance(size, int) else -1 for size in shape(node)]
        sizes[axis] = 1
        args = (args[0], sizes)
    elif node.target is _ATTENTION and index == -1:  # The last row of a causal mask hides nothing.
        args, kwargs = args[:5], {key: value for key, value in kwargs.items() if key != "is_causal"}
    return add(node.target, *args, **kwargs)
