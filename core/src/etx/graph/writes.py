"""Analyze in-place operators and views, and remove the writes that would make a graph unsafe to transform."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, Node

from etx._compat import torch_compat
from etx.graph import programs
from etx.graph.builder import Builder
from etx.graph.nodes import arguments, is_tensor, op_name, reached


def written(node: Node) -> list[Node]:
    """Return the arguments that ``node`` writes to."""
    schema = torch_compat.schema(node)
    if schema is None or not schema.is_mutable:
        return []
    found: list[Node] = []
    for declared, value in zip(schema.arguments, arguments(node).values(), strict=True):
        if declared.alias_info is not None and declared.alias_info.is_write:
            torch.fx.map_arg(value, found.append)
    return found


def aliased(node: Node) -> Node | None:
    """Return the argument whose memory the result may share, as for a view or an in-place operator, or None."""
    if node.target is operator.getitem:
        source = node.all_input_nodes[0]
        return source if aliased(source) else None
    schema = torch_compat.schema(node)
    shares = schema and (any(result.alias_info for result in schema.returns) or schema.name == "aten::dropout")
    return node.all_input_nodes[0] if shares and node.all_input_nodes else None


def viewed(node: Node) -> Node | None:
    """Return the node whose memory the result shares. By its schema alone, a ``reshape`` that copies would count."""
    if (source := aliased(node)) is None or not (is_tensor(node) and is_tensor(source)):
        return source
    return source if node.meta["val"].untyped_storage() is source.meta["val"].untyped_storage() else None


def _base(node: Node) -> Node:
    while source := aliased(node):
        node = source
    return node


def may_change(node: Node) -> bool:
    """Tell whether any operator writes to the memory of ``node``, directly or through a view."""
    sharing = reached([_base(node)], lambda source: (user for user in source.users if aliased(user) is source))
    return any(source in written(user) for source in sharing for user in source.users)


def written_placeholders(graph: Graph) -> list[Node]:
    """Return the placeholders that the graph writes to, directly or through a view."""
    bases = (_base(target) for node in graph.nodes for target in written(node))
    return [base for base in dict.fromkeys(bases) if base.op == "placeholder"]


def protect_inputs(program: ExportedProgram) -> list[Node]:
    """Make the graph write to copies of its inputs, because ExecuTorch would return each written input as an output."""
    inputs = programs.user_inputs(program)
    changed = [node for node in written_placeholders(program.graph) if node in inputs]
    for node in changed:
        with program.graph.inserting_after(program.graph.find_nodes(op="placeholder")[-1]):
            clone = program.graph.call_function(torch.ops.aten.clone.default, (node,))
        node.replace_all_uses_with(clone, lambda user, clone=clone: user is not clone)  # type: ignore[misc]
    if changed:
        programs.repair(program)
    return changed


def protect_old_state(program: ExportedProgram) -> None:
    """Clone each output that shares memory with a buffer that the call overwrites, such as the buffer's old value."""
    signature, output = program.graph_signature, program.graph.output_node()
    state = set(signature.buffers_to_mutate.values())
    if not state or program.dialect == "EDGE":  # Edge has no views, and the end of lowering handles the rest.
        return
    results: Any = output.args[0]
    copies = list(results)
    for index, (node, spec) in enumerate(zip(results, signature.output_specs, strict=True)):
        buffer = signature.inputs_to_buffers.get(_base(node).name)
        if buffer in state and not (spec.target == buffer and node.op == "placeholder"):
            copies[index] = Builder(output)(torch.ops.aten.clone.default, node)
    if copies != list(results):
        output.args = (tuple(copies),)
        programs.repair(program)


def _functionalize(program: ExportedProgram) -> ExportedProgram:
    program = program.run_decompositions({})
    protect_old_state(program)
    return program


def without_aliased_writes(program: ExportedProgram) -> ExportedProgram:
    """Return the program without in-place writes, if any write is visible through a view or changes a placeholder.

    A pass or a quantizer that puts a node between a view and the write to it would lose the write. A plain ``relu_`` or
    ``+=`` on a fresh tensor is harmless, and not worth retracing.
    """

    def is_private(target: Node, writer: Node) -> bool:
        if target.op == "placeholder" or any(user is not writer and aliased(user) is target for user in target.users):
            return False
        source = aliased(target)
        return source is None or (source in written(target) and is_private(source, target))

    if all(is_private(target, node) for node in program.graph.nodes for target in written(node)):
        return program
    return program if _try_returning_state(program) else _functionalize(program)


def _try_returning_state(program: ExportedProgram) -> bool:
    """Turn in-place writes into outputs of the graph without retracing it, and tell whether that was possible.

    It is possible if only custom operators write, and each writes to a whole buffer such as a cache.
    """
    graph, signature = program.graph, program.graph_signature
    writers = [node for node in graph.nodes if written(node)]
    if any(node.op == "get_attr" for node in graph.nodes) or not all(
        _only_updates_a_buffer(n, signature) for n in writers
    ):
        return False
    latest: dict[Node, Node] = {}
    for node in writers:
        (target,), add = written(node), Builder(node)
        updated = add(operator.getitem, add(torch_compat.FUNCTIONAL_CALL, node.target, **arguments(node)), 1)
        target.replace_all_uses_with(updated, lambda user, node=node: user > node)  # type: ignore[misc]
        latest[target] = updated
        graph.erase_node(node)
    output: Any = graph.output_node()
    output.args = ((*latest.values(), *output.args[0]),)
    signature.output_specs[:0] = [
        OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(value.name), signature.inputs_to_buffers[buffer.name])
        for buffer, value in latest.items()
    ]
    graph.eliminate_dead_code()
    programs.repair(program)
    return True


def _only_updates_a_buffer(node: Node, signature: Any) -> bool:
    target, *others = written(node)
    is_custom = not op_name(node).startswith("aten.") and not aliased(node) and not node.users
    is_whole = target.name in signature.inputs_to_buffers and not signature.buffers_to_mutate
    is_once = sum(target in written(user) for user in target.users) == 1
    # A view that is taken before the write would have to follow it.
    is_viewed = any(aliased(user) is target and user < node for user in target.users)
    return is_custom and is_whole and is_once and not is_viewed and not others


def without_writes(program: ExportedProgram) -> ExportedProgram:
    """Remove the writes that ``without_aliased_writes`` leaves. The program is retraced only if that is needed."""
    is_done = all(_try_functional_form(node) for node in list(program.graph.nodes) if written(node))
    return program if is_done else _functionalize(program)


def _try_functional_form(node: Node) -> bool:
    """Replace an in-place operator with its functional form if that is safe, and tell whether it was."""
    name, _, overload = node.target.__name__.partition(".")  # type: ignore[union-attr]
    target: Any = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
    destination = written(node)[0]
    if (
        target is None
        or destination.op == "placeholder"  # After quantization, a copy writes the state back.
        or torch_compat.schema_of(target).is_mutable
        or torch.Tag.nondeterministic_seeded in target.tags
        or any(user > node for user in destination.users)
    ):
        return False
    trial = Builder(node)(target, *node.args, **node.kwargs)
    keeps_type = trial.meta["val"].dtype == node.meta["val"].dtype
    node.graph.erase_node(trial)
    if keeps_type:
        node.target = target
    return keeps_type
