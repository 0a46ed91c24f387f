"""Count how much of a graph's weights is quantized."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import control_flow, programs, writes
from etx.graph.constants import is_weight
from etx.graph.nodes import op_name

_WEIGHTED = ("aten.linear.", "aten.conv", "aten.addmm.")
_EMBEDDING = "aten.embedding.default"
# A weight is followed through changes of shape, and through the unpacking of torchao's tensor subclasses.
_TRANSPARENT = ("aten.view.", "aten.reshape.", "aten.permute.", "aten.t.", "aten.transpose.", "export.access_subclass")


@dataclass(frozen=True)
class WeightCount:
    """Counts of weight elements. Only tensors with two or more axes count, as biases and norms always stay float."""

    quantized: int
    total: int
    # This is true if a float weight goes straight into a linear or a convolution, which quantizers should take.
    has_layers: bool


def _is_conversion(node: Node) -> bool:
    return node.op == "call_function" and "quantize" in op_name(node).split(".", 1)[-1]


def is_quantized(program: ExportedProgram) -> bool:
    return any(_is_conversion(node) for node in control_flow.all_calls(program))


def count(program: ExportedProgram) -> WeightCount:
    counts = list(map(_count, control_flow.with_bodies(program)))
    return WeightCount(
        sum(item.quantized for item in counts), sum(item.total for item in counts), any(c.has_layers for c in counts)
    )


def _count(program: ExportedProgram) -> WeightCount:
    quantized = total = 0
    has_layers = False
    signature = program.graph_signature
    state = [name for name, buffer in signature.inputs_to_buffers.items() if buffer in _state(program)]
    inputs = {*programs.user_inputs(program), *writes.written_placeholders(program.graph)}
    for node in program.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if node in inputs or node.name in state or not isinstance(value, torch.Tensor) or value.dim() < 2:
            continue
        # A conversion's later arguments are scales and zero points, which are not weights.
        uses = [(user, source) for user, source in _uses(node) if not _is_conversion(user) or user.args[0] is source]
        uses = [use for use in uses if use[0].target is not control_flow.CALL]  # This is a loop's initial state.
        is_table = value.dtype in (torch.int8, torch.uint8) and any(op_name(user) == _EMBEDDING for user, _ in uses)
        if is_table or any(_is_conversion(user) for user, _ in uses):
            quantized += value.numel()
            total += value.numel()
        elif uses and value.is_floating_point() and is_weight(node):
            total += value.numel()
            has_layers |= any(op_name(user).startswith(_WEIGHTED) for user, _ in uses)
    return WeightCount(quantized, total, has_layers)


def left_in_float(program: ExportedProgram) -> int:
    """Count the weight elements that count as quantized, but that a lowered program stores as floats after all."""
    inputs, found = programs.user_inputs(program), 0
    for node in program.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if node not in inputs and isinstance(value, torch.Tensor) and value.dim() > 1 and value.is_floating_point():
            is_state = program.graph_signature.inputs_to_buffers.get(node.name) in _state(program)
            is_converted = any(_is_conversion(user) and user.args[0] is source for user, source in _uses(node))
            found += value.numel() * (is_converted and not is_state)
    return found


def _state(program: ExportedProgram) -> Collection[str]:
    return program.graph_signature.buffers_to_mutate.values()


def _uses(node: Node) -> list[tuple[Node, Node]]:
    """Return each user of ``node``, looking through changes of shape, with the node that it reads directly."""
    uses = []
    for user in node.users:
        uses += _uses(user) if op_name(user).startswith(_TRANSPARENT) else [(user, node)]
    return uses
