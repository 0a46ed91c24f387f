"""Tell the integers that a model computes with apart from its indices and masks, and keep that arithmetic exact.

Delegates tend to hold an int64 in 32 bits, and to divide and sum in floating point.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx._compat import torch_compat
from etx.graph import control_flow, programs
from etx.graph.builder import keep_on_cpu
from etx.graph.nodes import is_float, is_integer, op_name, reached, short_name

_DIVISIONS = {"remainder", "fmod", "div", "floor_divide", "pow", "square", "prod"}
_SUMS = {"sum", "cumsum", "mm", "bmm", "matmul", "dot"}
_ARITHMETIC = {*_DIVISIONS, *_SUMS, "add", "sub", "rsub", "mul"}
# The result of these operators is small, however large their input is.
_BOUNDING = {"remainder", "fmod", "clamp", "clip", "bitwise_and", "__and_", "sign", "argmax", "argmin"}
_INDEXING = ("embedding", "index", "gather", "scatter", "take", "one_hot", "item", "repeat_interleave", "bincount")
_CASTS = {"to", "_to_copy", "type_as"}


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
        return self.has(_DIVISIONS | _SUMS) or (self.is_returned and self.has(_ARITHMETIC))


def use_of(source: Node) -> Use:
    nodes = reached([source], lambda node: filter(is_integer, node.users))
    unbounded = reached(
        [source], lambda node: (user for user in node.users if user in nodes and short_name(user) not in _BOUNDING)
    )
    readers = [(node, user) for node in unbounded for user in node.users if user.op == "call_function"]
    return Use(
        nodes,
        is_index=any(_takes_as_index(user, node) for node, user in readers),
        becomes_float=any(is_float(user) for _, user in readers),
        is_returned=any(user.op == "output" for node in nodes for user in node.users),
    )


def _takes_as_index(user: Node, node: Node) -> bool:
    """Tell whether ``user`` may index with ``node``. Any operator outside ATen may, and might not check the index."""
    if torch_compat.schema(user) and not op_name(user).startswith("aten."):
        return True
    is_data = user.args[0] is node and is_integer(user) and len(user.all_input_nodes) > 1
    return short_name(user).startswith(_INDEXING) and not is_data


def is_mask(x: torch.Tensor) -> bool:
    return bool(((x == 0) | (x == 1)).all())


def keep_exact(program: ExportedProgram, example: Sequence[torch.Tensor] | None) -> None:
    """Keep on the CPU the arithmetic on integers that may be large: inputs, state, and casts from floats.

    The body of a branch or a loop has no ``example``, so any of its inputs may be a mask.
    """
    for _, flow in control_flow.find_flows(program):
        for body in flow.bodies:
            keep_exact(body, None)
    graph, signature = program.graph, program.graph_signature
    given = programs.user_inputs(program)
    masks = given if example is None else [node for node, x in zip(given, example, strict=True) if is_mask(x)]
    state = set(signature.buffers_to_mutate.values())
    for source in filter(is_integer, graph.nodes):
        is_cast = short_name(source) in _CASTS and is_float(source.args[0])
        if not (is_cast or source in given or signature.inputs_to_buffers.get(source.name) in state):
            continue
        use = use_of(source)
        if use.is_index or is_cast or source in masks:
            is_needed = use.has(_DIVISIONS) or (use.is_computed_with and not (use.is_index or use.becomes_float))
        else:
            is_needed = True
        if is_needed and (use.has(_ARITHMETIC) or source.meta["val"].dtype == torch.int64):
            readers = {user for node in use.nodes for user in node.users if not _takes_as_index(user, node)}
            for node in filter(torch_compat.schema, use.nodes | readers):
                keep_on_cpu(node)


def exact_outputs(program: ExportedProgram) -> list[int]:
    """Return the indices of the outputs that do not depend on any floating-point value."""
    floats = [node for node in program.graph.nodes if is_float(node)]
    rounded = reached(floats, lambda node: node.users)
    return [index for index, node in enumerate(programs.user_outputs(program)) if node not in rounded]
