"""Rewrite each operator that contains a graph: inline it, unroll it, or cut its bodies out."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etx._compat import torch_compat
from etx.errors import UsageError
from etx.graph import source_lines, writes
from etx.graph.builder import EXACT, Builder, is_marked
from etx.graph.nodes import is_tensor, shape
from etx.graph.tracing import constant_value, insert
from etx.spec.extensions import CaptureRewrite
from etx.spec.recipe import ExportRecipe
from etx.steps.capture.flatten import flatten
from etx.steps.capture.rewrites import CapturedCall, rewrite
from etx_builtins.control_flow import bounds, loops
from etx_builtins.control_flow.outline import body_of, outline
from etx_builtins.control_flow.policy import ControlFlowPolicy

aten = torch.ops.aten
# A loop with at most this many steps is always unrolled, since each step of a real loop calls the delegate once.
_FEW_STEPS = 4
_WITH_BODIES = (
    torch_compat.COND,
    torch_compat.SCAN,
    torch_compat.WHILE_LOOP,
    torch_compat.MAP,
    torch_compat.GRAD_MODE,
    torch_compat.AUTOCAST,
)


def create_rewrite(recipe: ExportRecipe) -> CaptureRewrite:
    """Return the capture rewrite that handles control flow for ``recipe``."""
    return CaptureRewrite(_WITH_BODIES, functools.partial(_rewrite, ControlFlowPolicy.of(recipe)))


def _rewrite(policy: ControlFlowPolicy, call: CapturedCall) -> Any:
    """Return the nodes that replace the call, or None if it is left to ExecuTorch."""
    node, constants, args = call.node, call.constants, list[Any](call.node.args)
    if node.target in (torch_compat.GRAD_MODE, torch_compat.AUTOCAST):
        # An autocast that has an effect was already removed, when the 16-bit floats were converted.
        position = 1 if node.target is torch_compat.GRAD_MODE else 4
        if policy.will_train and position == 1:
            return None
        return insert(Builder(node), constants, body_of(node, position), args[position + 1 :])
    if node.target is torch_compat.WHILE_LOOP:
        condition, body = (loops.as_function(body_of(node, position)) for position in (0, 1))
        return call.trace(
            loops.while_as_scan, condition, body, *args[2:], bounds.bound_of(node, constants), policy.unrolls
        )
    if node.target is torch_compat.MAP:
        return call.trace(loops.map_as_scan, loops.as_function(body_of(node, 0)), *args[1:])
    if node.target is torch_compat.SCAN and _is_unrolled(node, policy):
        return call.trace(loops.unroll, loops.as_function(body_of(node, 0)), *args[1:])
    if node.target is torch_compat.COND and (known := constant_value(args[0], constants)) is not None:
        return call.trace(loops.as_function(body_of(node, 1 if known else 2)), *args[3])
    if not _can_be_outlined(node):
        return None
    if policy.will_train and not is_marked(node, EXACT):
        return call.trace(
            loops.select_results, args[0], *(loops.as_function(body_of(node, n)) for n in (1, 2)), args[3]
        )
    flow, results = outline(node, constants, lambda body: rewrite(name_modules(flatten(body)), call.rewrites))
    call.control_flow.append(flow)
    return results


def _is_unrolled(node: Node, policy: ControlFlowPolicy) -> bool:
    length = shape(list[Any](node.args)[2][0])[0]
    if is_marked(node, EXACT):
        return False
    if not isinstance(length, int) and policy.will_train:
        raise UsageError(
            f"Training unrolls each loop, and this one has a dynamic length ({source_lines.quoted(node)}).",
            "Export with a fixed length, or without the qat option.",
            code="static-shapes-only",
        )
    return isinstance(length, int) and (policy.unrolls or length <= _FEW_STEPS)


def _can_be_outlined(node: Node) -> bool:
    """Tell whether the bodies write to no operand, and return only tensors whose sizes do not depend on data."""
    bodies = [body_of(node, position) for position in ((1, 2) if node.target is torch_compat.COND else (0,))]
    gives_tensors = all(map(is_tensor, node.users)) and not node.meta.get("unbacked_bindings")
    return gives_tensors and not any(writes.written_placeholders(body.graph) for body in bodies)


def name_modules(program: ExportedProgram) -> ExportedProgram:
    """Assign each node inside a body to the module that owns its weights, since torch records no module there."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    owners = {node: spec.target.rpartition(".")[0] for node, spec in pairs if spec.target and "." in spec.target}
    _name_modules(program.graph_module, owners)
    return program


def _name_modules(module: GraphModule, owners: Mapping[Node, str]) -> None:
    for node in (node for node in module.graph.nodes if node.target in _WITH_BODIES):
        operands = [item for item in torch_compat.flatten(node.args)[0] if getattr(item, "op", None) != "get_attr"]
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
