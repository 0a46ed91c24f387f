"""Tell the kinds of node apart that the lowering treats in their own ways."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import op_name

# No tensor of a Core ML program may have more axes.
MOST_AXES = 5
# These give the same elements in the same order.
RESHAPES = {
    *("view_copy", "reshape", "squeeze_copy", "unsqueeze_copy", "alias_copy", "detach_copy", "lift_fresh_copy"),
    *("clone", "_clone_dim_order"),
}
CASTS = {"_to_copy", "_to_dim_order_copy"}


def kind(node: Node) -> str:
    """Return the operator's name without its namespace and overload, such as ``add``."""
    parts = op_name(node).split(".")
    return parts[len(parts) > 1] if node.op == "call_function" else ""


def tensors(node: Node) -> list[torch.Tensor]:
    """Return the fake tensors of the node's results."""
    value: Any = node.meta.get("val")
    return [item for item in (value if isinstance(value, tuple | list) else [value]) if isinstance(item, torch.Tensor)]


def is_size(node: Node) -> bool:
    return node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt | int)


def is_weight(node: Node) -> bool:
    """Tell whether the node dequantizes a stored tensor."""
    return kind(node).startswith("dequantize") and all(source.op == "placeholder" for source in node.all_input_nodes)


def is_attached(node: Node) -> bool:
    """Tell whether the node must run wherever its reader does. Core ML takes no number, and no int8, as an input."""
    return is_size(node) or is_weight(node)


def with_attached(node: Node) -> list[Node]:
    """Return the sizes and the weights that ``node`` reads, and then the node, in the graph's order."""
    return sorted({node, *(x for item in filter(is_attached, node.all_input_nodes) for x in with_attached(item))})


def updates(program: ExportedProgram) -> dict[Node, Node]:
    """Map the placeholder of each buffer that a call changes to the node with its new value."""
    signature, by_name = program.graph_signature, {node.name: node for node in program.graph.nodes}
    new = {target: by_name[name] for name, target in signature.buffers_to_mutate.items()}
    return {by_name[name]: new[target] for name, target in signature.inputs_to_buffers.items() if target in new}
