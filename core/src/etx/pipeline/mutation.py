"""In-place operators: which state a graph writes to, and making the writes safe to transform."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx import _compat, graphs


def _written(node: Node) -> Iterator[Node]:
    schema = _compat.schema(node)
    for declared in schema.arguments if schema else ():
        if declared.alias_info is not None and declared.alias_info.is_write:
            value = graphs.argument(node, declared.name)
            yield from (
                item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, Node)
            )


def _aliased(node: Node) -> Node | None:
    """The node whose memory ``node`` may share."""
    if node.target is operator.getitem:
        source = node.all_input_nodes[0]
        return source if _aliased(source) else None
    schema = _compat.schema(node)
    shares = schema and (any(result.alias_info for result in schema.returns) or schema.name == "aten::dropout")
    return node.all_input_nodes[0] if shares and node.all_input_nodes else None


def _base(node: Node) -> Node:
    while source := _aliased(node):
        node = source
    return node


def written_placeholders(program: ExportedProgram) -> list[Node]:
    bases = (_base(target) for node in program.graph.nodes for target in _written(node))
    return [base for base in dict.fromkeys(bases) if base.op == "placeholder"]


def protect_inputs(program: ExportedProgram) -> list[Node]:
    """Have the graph write to copies of its inputs. ExecuTorch would return each written input as an output."""
    inputs = graphs.user_inputs(program)
    written = [node for node in written_placeholders(program) if node in inputs]
    for node in written:
        with program.graph.inserting_after(program.graph.find_nodes(op="placeholder")[-1]):
            clone = program.graph.call_function(torch.ops.aten.clone.default, (node,))
        node.replace_all_uses_with(clone, lambda user, clone=clone: user is not clone)  # type: ignore[misc]
    if written:
        graphs.repair(program)
    return written


def functional(program: ExportedProgram) -> ExportedProgram:
    """Remove in-place writes if any is seen through another name.

    A pass or a quantizer that puts a node between a view and the write to it would lose the write. A plain
    ``relu_`` or ``+=`` on a fresh tensor is harmless, and not worth tracing again.
    """

    def is_private(target: Node, writer: Node) -> bool:
        if target.op == "placeholder" or any(user is not writer and _aliased(user) is target for user in target.users):
            return False
        source = _aliased(target)
        return source is None or (source in _written(target) and is_private(source, target))

    if all(is_private(target, node) for node in program.graph.nodes for target in _written(node)):
        return program
    return program.run_decompositions({})
