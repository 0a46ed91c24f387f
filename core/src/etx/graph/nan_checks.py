"""Find where a graph checks for NaN or Inf, and which nodes feed the checks. This is not in the public toolkit."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import control_flow, programs
from etx.graph.nodes import COMPARISONS, is_float, op_name, reached, short_name

_CHECKS = {
    *("isnan", "isinf", "isfinite", "isposinf", "isneginf", "nan_to_num", "fmax", "fmin"),
    *("nansum", "nanmean", "nanmedian", "nanquantile"),
}


def checks_in(program: ExportedProgram) -> list[Node]:
    """Return the nodes that check for NaN or Inf, and the branches and loops that contain such a node."""
    flows = control_flow.find_flows(program)
    inside = [node for node, flow in flows if any(map(checks_in, flow.bodies))]
    return [node for node in program.graph.nodes if _is_check(node)] + inside


def _is_check(node: Node) -> bool:
    name = short_name(node)
    if name not in _CHECKS and (name not in COMPARISONS or len(node.args) < 2):
        return False
    x: Any = node.args[0]
    if name in _CHECKS or not is_float(x):
        return is_float(x)
    # Decomposed attention compares with -Inf to find fully masked rows. It does receive -Inf, and is not counted.
    is_attention = any(short_name(user) == "_softmax" for user in x.users)
    return node.args[1] is x or (has_infinite_argument(node) and not is_attention)


def carriers(program: ExportedProgram) -> set[Node]:
    """Return the checks, and the nodes through which a value can reach one, in this call or through the state."""
    signature, results = program.graph_signature, program.graph.output_node().all_input_nodes
    written = {signature.buffers_to_mutate.get(node.name): node for node in results}

    def sources(node: Node) -> Iterable[Node]:
        buffer = signature.inputs_to_buffers.get(node.name, "")
        return [written[buffer]] if buffer in written else filter(_can_carry, node.all_input_nodes)

    return reached(checks_in(program), sources)


def checked_inputs(program: ExportedProgram) -> list[bool]:
    """Tell, for each input, whether a NaN in it can reach a check."""
    found = carriers(program)
    return [node in found for node in programs.user_inputs(program)]


def with_gaps(x: torch.Tensor) -> torch.Tensor:
    """Return a copy of ``x`` in which every third element is NaN."""
    return x.masked_fill(torch.arange(x.numel()).reshape(x.shape) % 3 == 0, math.nan)


def _can_carry(node: Node) -> bool:
    return is_float(node) or isinstance(node.meta.get("val"), list | tuple) or is_torchao_op(node)


def is_torchao_op(node: Node) -> bool:
    """Tell whether ``node`` is a torchao operator. A source transform added it, so it is not part of the model."""
    return op_name(node).startswith("torchao.")


def has_infinite_argument(node: Node) -> bool:
    return any(isinstance(value, float) and not math.isfinite(value) for value in (*node.args, *node.kwargs.values()))
