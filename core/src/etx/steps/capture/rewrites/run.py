"""Rewrite a captured graph until it has no recurrent layer or suppression, and no control flow with a graph inside."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etx import _compat
from etx.errors import ExportError, UsageError
from etx.graph import programs, source_lines, writes
from etx.graph.builder import EXACT, Builder, is_marked
from etx.graph.constants import Constants
from etx.graph.control_flow import ControlFlow
from etx.graph.editor import reshape_for_view
from etx.graph.nodes import arguments, is_tensor, op_name, shape
from etx.graph.tracing import insert, replace_results, trace
from etx.steps.capture.flatten import flatten
from etx.steps.capture.rewrites import recurrent, selection, suppression
from etx.steps.control_flow import bounds, loops
from etx.steps.control_flow.outline import body_of, outline
from etx.steps.control_flow.target import Target

aten = torch.ops.aten
# A loop of no more steps is unrolled for any backend, since each step of a real one is a call of the delegate.
_FEW_STEPS = 4
_WITH_BODIES = (_compat.COND, _compat.SCAN, _compat.WHILE_LOOP, _compat.MAP, _compat.GRAD_MODE, _compat.AUTOCAST)


def rewrite(target: Target, program: ExportedProgram) -> tuple[ExportedProgram, list[ControlFlow]]:
    graph, flows, left = program.graph, list[ControlFlow](), set[Node]()
    if selection.use_index_select(graph) or any(map(_is_rewritten, graph.nodes)):
        _name_modules(program.graph_module, _owners(program))
        constants = Constants(program)
        while nodes := [node for node in graph.nodes if _is_rewritten(node) and node not in left]:
            for node in graph.find_nodes(op="call_function", target=aten.detach_.default):
                node.target = aten.detach.default  # It follows each torch.tensor(), which is then no constant.
            for node in nodes:
                if not _rewrite(node, constants, target, flows):
                    left.add(node)
        reshape_for_view(graph)
        constants.sweep()
        _drop_unused_bodies(program.graph_module)
        programs.repair(program)
    return writes.without_aliased_writes(program), flows


def _drop_unused_bodies(module: GraphModule) -> None:
    """torch's ``delete_all_unused_submodules`` also deletes the bodies within a body that is in use."""
    used = {str(node.target).partition(".")[0] for node in module.graph.nodes if node.op in ("get_attr", "call_module")}
    for name in dict(module.named_children()).keys() - used:
        delattr(module, name)


def _is_rewritten(node: Node) -> bool:
    return node.op == "call_function" and (
        node.target in recurrent.REWRITES or node.target in _WITH_BODIES or op_name(node) in suppression.NAMES
    )


def _rewrite(node: Node, constants: Constants, target: Target, flows: list[ControlFlow]) -> bool:
    """False if the node is left to ExecuTorch."""
    add, args = Builder(node), list[Any](node.args)
    traced = functools.partial(trace, add, constants)
    if node.target in recurrent.REWRITES:
        results = traced(recurrent.REWRITES[node.target], *arguments(node).values())
    elif op_name(node) in suppression.NAMES:
        classes = args[2] if len(args) > 3 else None
        results = traced(
            suppression.suppress, *args[:2], classes, args[-1], _bounded(node, suppression.most_read(node))
        )
    elif node.target in (_compat.GRAD_MODE, _compat.AUTOCAST):
        # An autocast that has an effect is gone with the other 16-bit floats.
        position = 1 if node.target is _compat.GRAD_MODE else 4
        if target.will_train and position == 1:
            return False
        results = insert(add, constants, body_of(node, position), args[position + 1 :])
    elif node.target is _compat.WHILE_LOOP:
        condition, body = (loops.interpreted(body_of(node, position)) for position in (0, 1))
        results = traced(loops.bounded, condition, body, *args[2:], bounds.bound_of(node, constants), target.unrolls)
    elif node.target is _compat.MAP:
        results = traced(loops.mapped, loops.interpreted(body_of(node, 0)), *args[1:])
    elif node.target is _compat.SCAN and _is_unrolled(node, target):
        results = traced(loops.unrolled, loops.interpreted(body_of(node, 0)), *args[1:])
    elif not _can_be_outlined(node):
        return False
    elif target.will_train and not is_marked(node, EXACT):
        results = traced(loops.selected, args[0], *(loops.interpreted(body_of(node, n)) for n in (1, 2)), args[3])
    else:
        flows.append(outline(node, constants, lambda body: rewrite(target, flatten(body))))
        return True
    replace_results(node, results)
    return True


def _bounded(node: Node, most: int | None) -> int:
    if most is None:
        raise ExportError(
            f"The number of boxes has no upper bound ({source_lines.quoted(node)}).",
            "Take the best ones first, as in `best = scores.topk(100).indices`.",
            code="unbounded-size",
        )
    return most


def _is_unrolled(node: Node, target: Target) -> bool:
    length = shape(list[Any](node.args)[2][0])[0]
    if is_marked(node, EXACT):
        return False
    if not isinstance(length, int) and target.will_train:
        raise UsageError(
            f"Training unrolls each loop, and this one has a dynamic length ({source_lines.quoted(node)}).",
            "Export with a fixed length, or without the qat option.",
            code="static-shapes-only",
        )
    return isinstance(length, int) and (target.unrolls or length <= _FEW_STEPS)


def _can_be_outlined(node: Node) -> bool:
    """Not if a body writes to an operand, or gives a number or a size that depends on values."""
    bodies = [body_of(node, position) for position in ((1, 2) if node.target is _compat.COND else (0,))]
    gives_tensors = all(map(is_tensor, node.users)) and not node.meta.get("unbacked_bindings")
    return gives_tensors and not any(writes.written_placeholders(body.graph) for body in bodies)


def _owners(program: ExportedProgram) -> dict[Node, str]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return {node: spec.target.rpartition(".")[0] for node, spec in pairs if spec.target and "." in spec.target}


def _name_modules(module: GraphModule, owners: Mapping[Node, str]) -> None:
    """torch records no module inside a body. A node is put in that of its weights."""
    for node in (node for node in module.graph.nodes if node.target in _WITH_BODIES):
        operands = [item for item in _compat.flatten(node.args)[0] if getattr(item, "op", None) != "get_attr"]
        for source in (source for source in node.all_input_nodes if source.op == "get_attr"):
            body: Any = module.get_submodule(str(source.target))
            pairs = zip(reversed(body.graph.find_nodes(op="placeholder")), reversed(operands), strict=False)
            inner = {new: owners[old] for new, old in pairs if isinstance(old, Node) and old in owners}
            for call in (call for call in body.graph.nodes if call.op == "call_function"):
                if not call.meta.get("nn_module_stack"):
                    paths = [inner[item] for item in call.all_input_nodes if item in inner][:1]
                    own = {path: (path, "torch.nn.Module") for path in paths if call.target not in _WITH_BODIES}
                    call.meta["nn_module_stack"] = {**(node.meta.get("nn_module_stack") or {}), **own}
            _name_modules(body, inner)
