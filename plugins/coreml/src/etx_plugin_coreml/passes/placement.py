"""``coreml/placement``: find the operators and the buffers that Core ML can have, and mark them for the partitioner.

A partitioner sees no weights and may not edit the graph, so this is a pass.
"""

from __future__ import annotations

import operator

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Editor, PassResult, fold_constants, get_mark, make_pass, mark
from etx_plugin_coreml import marks
from etx_plugin_coreml.lowering import nodes
from etx_plugin_coreml.lowering.trial import Trials
from etx_plugin_coreml.options import DEFAULT_TARGET, IOS_18
from etx_plugin_coreml.passes.float16 import SEPARATE_METHODS


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    target = getattr(context.options, "target", DEFAULT_TARGET)

    def try_operators(editor: Editor) -> None:
        trials = Trials(editor.constants, target)
        for node in editor.graph.nodes:
            if node.op == "call_function" and node.users and node.target is not operator.getitem:
                if not nodes.is_attached(node) and not context.keeps_on_cpu(node) and (reason := trials.refusal(node)):
                    mark(node, marks.REFUSAL, reason)

    def keep_wide_integers(editor: Editor) -> None:
        for node in _passed_through(editor):
            mark(node, marks.REFUSAL, "it passes int64 from an input to an output, and Core ML has 32 bits")

    def offer_state(editor: Editor) -> None:
        for buffer, update in nodes.updates(program).items():
            if reason := _not_state(program, buffer, update, target, context):
                editor.decline(update, f"ExecuTorch keeps its buffer, because {reason}")
            else:
                mark(buffer, marks.STATE)

    # The Edge dialect makes each number a float64 tensor and a cast, so constants are folded first.
    return make_pass(
        fold_constants, _copy_for_each_reader, try_operators, keep_wide_integers, offer_state, functional=False
    )(program, context)


def _copy_for_each_reader(editor: Editor) -> None:
    """Give each operator its own copies of the sizes and weights that it reads, so that those can go where it goes."""
    for node in reversed(list(editor.graph.nodes)):
        is_read_from_values = nodes.kind(node) in ("_local_scalar_dense", "item", "getitem")
        if nodes.is_attached(node) and not is_read_from_values:
            for reader in sorted(user for user in node.users if user.op != "output"):
                with editor.graph.inserting_before(reader):
                    reader.replace_input_with(node, copy := editor.graph.node_copy(node))
                copy.meta["nn_module_stack"] = reader.meta.get("nn_module_stack", {})


def _passed_through(editor: Editor) -> set[Node]:
    """Return the calls on a path of int64 from an input to an output. Such values may be ids or times of any size."""
    reached: set[Node] = set()
    for node in editor.graph.nodes:
        is_input = node.op == "placeholder" and node not in editor.constants
        if any(x.dtype == torch.int64 for x in nodes.tensors(node)) and node.op != "output":
            if is_input or reached.intersection(node.all_input_nodes):
                reached.add(node)
    found: set[Node] = set()
    for node in sorted(reached, reverse=True):
        if node.op == "call_function" and any(user.op == "output" or user in found for user in node.users):
            found.add(node)
    return found


def _not_state(program: ExportedProgram, buffer: Node, update: Node, target: int, context: etx.Context) -> str | None:
    name = program.graph_signature.inputs_to_buffers[buffer.name]
    value = {**program.constants, **program.state_dict}[name]
    if target < IOS_18:
        return f"Core ML has state only from iOS {IOS_18} on"
    is_float16 = not any(get_mark(node, marks.FLOAT32) for node in (update, *buffer.users))
    if value.dtype != torch.float32 or not value.dim() or not is_float16 or "coreml/float16" not in context.passes:
        return "Core ML's state is a tensor of float16"
    if context.method not in context.state.get(SEPARATE_METHODS, ()):
        return "methods cannot share Core ML's state"
    return "Core ML's state starts as zeros" if value.any() else None
