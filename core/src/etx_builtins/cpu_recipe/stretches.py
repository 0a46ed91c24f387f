"""Find the stretches of a lowered graph that a CPU recipe could take."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx._compat import torch_compat
from etx.graph.builder import needs_own_kernel
from etx.graph.constants import Constants
from etx.graph.nodes import arguments, is_pure, is_tensor, op_name, packet_name, same_size, shape
from etx.graph.writes import written

_COPIES = ("dim_order_ops._to_dim_order_copy.default", "dim_order_ops._clone_dim_order.default")
_MOVES = {"clone", "cat", "copy", "full", "full_like", "scalar_tensor", "arange", "constant_pad_nd"}


def computes(node: Node) -> bool:
    """Tell whether ``node`` is an operator that does more than move, make or convert values."""
    is_aten = node.op == "call_function" and op_name(node).startswith("aten.")
    return is_aten and not packet_name(node).endswith("_copy") and packet_name(node) not in _MOVES


def is_conversion(node: Any, kind: str) -> bool:
    """Tell whether ``node`` is one of PT2E's operators of this ``kind``, which is ``quantize`` or ``dequantize``."""
    is_call = isinstance(node, Node) and node.op == "call_function"
    return is_call and op_name(node).partition(".")[2].startswith(f"{kind}_")


def constant_nodes(program: ExportedProgram, stored: Constants) -> set[Node]:
    """Return the nodes that have the same value in every call, such as a dequantized and transposed weight."""
    found = set(stored)
    for node in program.graph.nodes:
        is_plain = is_pure(node) or is_conversion(node, "dequantize") or is_conversion(node, "quantize")
        if is_plain and node.all_input_nodes and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def find(program: ExportedProgram, constants: set[Node]) -> Iterator[tuple[list[Node], Node]]:
    """Yield each stretch's nodes, with the node before which they can all be computed at once."""
    stretch = dict[Node, None]()
    for node in [node for node in program.graph.nodes if node not in constants]:
        if _can_move(node, stretch):
            stretch[node] = None
        elif written(node) or any(source in stretch for source in node.all_input_nodes):
            if any(map(computes, stretch)):
                yield list(stretch), node
            stretch = {}


def size_source(node: Node, size: Node) -> tuple[Node, int] | None:
    """Return a tensor that ``node`` reads, with the axis of it whose length is the dynamic ``size``."""
    pairs = ((item, axis) for item in filter(is_tensor, node.all_input_nodes) for axis in range(len(shape(item))))
    return next((pair for pair in pairs if same_size(shape(pair[0])[pair[1]], size.meta["val"])), None)


def has_one_dynamic_size(node: Node) -> bool:
    is_view = packet_name(node) == "view_copy" and -1 not in arguments(node)["size"]
    return is_view and sum(isinstance(size, Node) for size in arguments(node)["size"]) == 1


def _can_move(node: Node, stretch: dict[Node, None]) -> bool:
    # as_strided reads its input's memory, which lies differently once a copy has become a view.
    if node.op != "call_function" or needs_own_kernel(node) or packet_name(node).startswith("as_strided"):
        return False
    if node.target is operator.getitem:
        return node.args[0] in stretch
    # The first recipe's rounding between two operators on the CPU serves no backend.
    if is_conversion(node, "dequantize"):
        return node.args[0] in stretch
    if is_conversion(node, "quantize"):
        is_undone = all(is_conversion(user, "dequantize") and user.args[1:] == node.args[1:] for user in node.users)
        return is_undone and node.args[0] in stretch and not any(map(needs_own_kernel, node.users))
    result = node.meta.get("val")
    first: Any = result[0] if isinstance(result, tuple | list) and result else result
    if not is_pure(node) or not (op_name(node).startswith("aten.") or op_name(node) in _COPIES):
        return False
    numbers = [item for item in node.all_input_nodes if not is_tensor(item)]
    tensors = [item.meta["val"] for item in node.all_input_nodes if is_tensor(item)]
    knows_sizes = has_one_dynamic_size(node) or all(
        isinstance(item.meta.get("val"), torch.SymInt) and size_source(node, item) for item in numbers
    )
    is_float32 = isinstance(first, torch.Tensor) and first.dtype == torch.float32
    return is_float32 and bool(tensors) and knows_sizes and all(map(_is_plain, (first, *tensors)))


def _is_plain(value: torch.Tensor) -> bool:
    """Tell whether the tensor is not empty, has no size that depends on values, and is not channels last."""
    if torch_compat.depends_on_values(value) or any(same_size(size, 0) for size in value.shape):
        return False
    strides = [stride for stride, size in zip(value.stride(), value.shape, strict=True) if not same_size(size, 1)]
    hints = list(map(torch_compat.typical_size, strides))
    return hints == sorted(hints, reverse=True)
