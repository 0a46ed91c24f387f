"""Quantize attention masks, whose huge negative number would use up any range.

A softmax gives the same result if a masked score is only well below the others. So on the way to a softmax the huge
number may saturate, at a value that the observers choose from the scores.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from etx.graph import is_float, packet_name, reached
from etx_plugin_qualcomm import operators

# A value at or below this is a mask's. Older models use -10,000.
HUGE = -9000.0
# In float32, a mask below this leaves nothing of the score that it is added to.
ABSORBING = -1e8
# No calibrated range that reaches this magnitude could also hold ordinary values.
_UNQUANTIZABLE = 1e8
_CARRIERS = {*operators.VIEWS, "index_select", "cat", "where", "add", "maximum", "minimum", "clamp", "cast"}
_ENDS = {"softmax", "exp"}
Stored = Callable[[Any], torch.Tensor | None]


def _numbers(node: Node, stored: Stored) -> tuple[float, float]:
    """Return the lowest and the highest of a node's constant operands, apart from weights and the bounds of a clamp."""
    if operators.kind(node) in (*operators.LAYERS, "clamp", "embedding") or not is_float(node):
        return 0.0, 0.0
    is_filled = "full" in packet_name(node) or packet_name(node) == "scalar_tensor"
    takes_numbers = is_filled or operators.kind(node) in (*operators.ARITHMETIC, "pad", "where")
    found = [item for item in node.args if isinstance(item, int | float)] if takes_numbers else []
    for value in map(stored, node.all_input_nodes):
        if value is not None and value.is_floating_point() and value.numel():
            found += map(float, value.nan_to_num(math.inf, math.inf, -math.inf).aminmax())
    return float(min(found, default=0)), float(max(found, default=0))


def before_softmax(graph: Graph) -> set[Node]:
    """Return the nodes that reach only softmaxes and exponentials, by operators that leave a masked place so."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = [user for user in node.users if "assert" not in packet_name(user)]
        if is_float(node) and readers and all(_passes_masks(user, found) for user in readers):
            found.add(node)
    return found


def ends_in_softmax(node: Node) -> bool:
    """Tell whether only softmaxes and exponentials read ``node`` and its views."""
    views = reached([node], lambda item: (user for user in item.users if operators.kind(user) in operators.VIEWS))
    readers = {user for item in views for user in item.users if "assert" not in packet_name(user)} - views
    return all(operators.kind(user) in _ENDS for user in readers)


def _passes_masks(user: Node, found: set[Node]) -> bool:
    return operators.kind(user) in _ENDS or (user in found and operators.kind(user) in _CARRIERS)


def unquantizable(graph: Graph, stored: Stored, saturating: set[Node]) -> set[Node]:
    """Return the nodes that read or hold a huge constant, unless it may saturate there."""
    holders, found = set[Node](), set[Node]()
    for node in (node for node in graph.nodes if node.op == "call_function"):
        least, most = _numbers(node, stored)
        if max(-least, most) >= _UNQUANTIZABLE or not holders.isdisjoint(node.all_input_nodes):
            is_mask = node in saturating and most < _UNQUANTIZABLE
            if is_mask and operators.kind(node) in (*_CARRIERS, "mul"):
                continue
            if operators.kind(node) not in _ENDS or not saturating.issuperset(node.all_input_nodes):
                found.add(node)
            passes_it_on = operators.kind(node) in (*_CARRIERS, "mul", "div", "sub", "neg", "pad", "")
            if is_float(node) and passes_it_on and not is_mask:
                holders.add(node)
    return found
