"""Where one huge value of an input can get to, and where an error beside it would show."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from etx.graph import Constants, arguments, is_tensor, same_size, shape, short_name

_BOUNDED = {"relu6", "hardtanh", "hardsigmoid", "sigmoid", "tanh", "softmax"}
_NORMS = {"layer_norm", "rms_norm", "group_norm", "instance_norm"}
_POOLS = {"adaptive_avg_pool2d", "avg_pool2d", "adaptive_max_pool2d", "max_pool2d", "mean", "sum", "amax"}


def unbounded(graph: Graph, constants: Constants) -> set[Node]:
    """What grows with one value of a float input. Pixels of 8 bits have no huge value."""
    inputs = (node for node in graph.find_nodes(op="placeholder") if node not in constants and is_tensor(node))
    found = {node for node in inputs if node.meta["val"].element_size() > 1}
    for node in graph.nodes:
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        if not (is_size or found.isdisjoint(node.all_input_nodes) or _bounds(node)):
            found.add(node)
    return found


def _bounds(node: Node) -> bool:
    if short_name(node) in ("clamp", "clip"):
        return all(isinstance(arguments(node)[end], int | float) for end in ("min", "max"))
    return short_name(node) in _BOUNDED | _NORMS


def seen_in_place(graph: Graph) -> set[Node]:
    """What reaches an output with its positions apart. Where they are all mixed first, the huge value outweighs."""
    found = {graph.output_node()}
    for node in reversed(graph.nodes):
        if any(user in found and not _mixes_positions(user) for user in node.users):
            found.add(node)
    return found


def _mixes_positions(node: Node) -> bool:
    """As pooling over a whole image does, and a linear layer that reads it flattened."""
    if isinstance(node.meta.get("val"), torch.SymInt):
        return True
    source = node.all_input_nodes[0] if node.all_input_nodes else None
    if source is None or not (is_tensor(node) and is_tensor(source)):
        return False
    if short_name(node) == "linear":
        while len(shape(source)) == 2 and source.all_input_nodes and is_tensor(source.all_input_nodes[0]):
            source = source.all_input_nodes[0]
        return len(shape(node)) == 2 and len(shape(source)) == 4 and same_size(shape(node)[0], shape(source)[0])
    if short_name(node) not in _POOLS or len(shape(source)) != 4:
        return False
    axes = arguments(node).get("dim")
    if short_name(node) in ("mean", "sum", "amax"):
        return not axes or {2, 3} <= {axis % 4 for axis in axes}
    return all(same_size(size, 1) for size in shape(node)[2:])
