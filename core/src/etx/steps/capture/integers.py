"""Tell the integers that a model computes with apart from its indices and masks.

Delegates tend to hold an int64 in 32 bits, and to divide and sum in floating point.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx._compat import torch_compat
from etx.graph import programs
from etx.graph.nodes import is_float, is_integer, op_name, reached, short_name

DIVISIONS = {"remainder", "fmod", "div", "floor_divide", "pow", "square", "prod"}
_SUMS = {"sum", "cumsum", "mm", "bmm", "matmul", "dot"}
ARITHMETIC = {*DIVISIONS, *_SUMS, "add", "sub", "rsub", "mul"}
# The result of these operators is small, however large their input is.
_BOUNDING = {"remainder", "fmod", "clamp", "clip", "bitwise_and", "__and_", "sign", "argmax", "argmin"}
_INDEXING = ("embedding", "index", "gather", "scatter", "take", "one_hot", "item", "repeat_interleave", "bincount")


@dataclass(frozen=True)
class Use:
    """A summary of how a graph uses an integer tensor. ``nodes`` are the integer tensors computed from it."""

    nodes: set[Node]
    is_index: bool
    becomes_float: bool
    is_returned: bool

    def has(self, names: Collection[str]) -> bool:
        return any(short_name(node) in names for node in self.nodes)

    @property
    def is_computed_with(self) -> bool:
        return self.has(DIVISIONS | _SUMS) or (self.is_returned and self.has(ARITHMETIC))


def use_of(source: Node) -> Use:
    nodes = reached([source], lambda node: filter(is_integer, node.users))
    unbounded = reached(
        [source], lambda node: (user for user in node.users if user in nodes and short_name(user) not in _BOUNDING)
    )
    readers = [(node, user) for node in unbounded for user in node.users if user.op == "call_function"]
    return Use(
        nodes,
        is_index=any(takes_as_index(user, node) for node, user in readers),
        becomes_float=any(is_float(user) for _, user in readers),
        is_returned=any(user.op == "output" for node in nodes for user in node.users),
    )


def takes_as_index(user: Node, node: Node) -> bool:
    """Tell whether ``user`` may index with ``node``. Any operator outside ATen may, and might not check the index."""
    if torch_compat.schema(user) and not op_name(user).startswith("aten."):
        return True
    is_data = user.args[0] is node and is_integer(user) and len(user.all_input_nodes) > 1
    return short_name(user).startswith(_INDEXING) and not is_data


def is_mask(x: torch.Tensor) -> bool:
    return bool(((x == 0) | (x == 1)).all())


def exact_outputs(program: ExportedProgram) -> list[int]:
    """Return the indices of the outputs that do not depend on any floating-point value."""
    floats = [node for node in program.graph.nodes if is_float(node)]
    rounded = reached(floats, lambda node: node.users)
    return [index for index, node in enumerate(programs.user_outputs(program)) if node not in rounded]
