"""Allow a model to use an input as scratch space, but not to keep state there, since a program changes no input."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx.errors import ExportError
from etx.graph import programs, writes
from etx.graph.nodes import is_integer, is_tensor, reached
from etx.program.signature import TensorSpec
from etx.spec.context import Context


def protect(program: ExportedProgram, specs: Sequence[TensorSpec], context: Context) -> None:
    """Raise an error if the model keeps state in an input. Otherwise make it write to a copy, and warn."""
    names = {node: spec.name for node, spec in zip(programs.user_inputs(program), specs, strict=True)}
    for node in (node for node in writes.written_placeholders(program.graph) if node in names):
        if _is_lost_state(node, program):
            raise ExportError(
                f"The model keeps state in its input {names[node]}: it writes there what it does not return. "
                "A program leaves its inputs unchanged, so the next call would not see it.",
                f"Return {names[node]} too, and pass it in again; or make it a buffer. "
                f"If it is only scratch space, start forward with {names[node]} = {names[node]}.clone().",
                code="writes-to-input",
            )
    for node in writes.protect_inputs(program):
        context.warn(
            f"The model writes to its input {names[node]}. The program leaves its inputs unchanged.",
            code="writes-to-input",
        )


def _is_lost_state(given: Node, program: ExportedProgram) -> bool:
    """Tell whether the writes to the input ``given`` are state that the caller would lose, and not scratch work.

    ``x /= 255`` is scratch work: the input is a float tensor, no other input flows into it, and the new values serve to
    compute an output.
    """
    views = reached([given], lambda node: (user for user in node.users if writes.aliased(user) is node))
    wholes = reached([given], lambda node: (user for user in node.users if node in writes.written(user)))
    writers = {user for node in views for user in node.users if node in writes.written(user)}
    outputs = [node for node in programs.user_outputs(program) if isinstance(node, Node)]
    if wholes.intersection(outputs):
        return False
    needed = reached(outputs, _data_of)
    is_read = any(user in needed and user > max(writers) for node in views for user in node.users)
    others = {node for node in programs.user_inputs(program) if node is not given}
    masks = {node for node in others if node.meta["val"].dtype == torch.bool}
    takes_others = bool(reached(writers, _data_of) & (others - masks))
    is_replaced = any(node.target is torch.ops.aten.copy_.default for node in wholes)
    return is_integer(given) or takes_others or is_replaced or not (is_read or writers & needed)


def _data_of(node: Node) -> Iterable[Node]:
    """Return the nodes whose values ``node`` reads. A tensor of which only a size is read does not count."""
    return node.all_input_nodes if is_tensor(node) or isinstance(node.meta.get("val"), list | tuple) else ()
