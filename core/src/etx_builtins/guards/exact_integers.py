"""Keep arithmetic on large integers from a backend, which may compute it in floats or in 32 bits."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram

from etx._compat import torch_compat
from etx.graph import control_flow, programs
from etx.graph.builder import keep_on_cpu
from etx.graph.nodes import is_float, is_integer, short_name
from etx.steps.capture.integers import ARITHMETIC, DIVISIONS, is_mask, takes_as_index, use_of

_CASTS = {"to", "_to_copy", "type_as"}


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
            is_needed = use.has(DIVISIONS) or (use.is_computed_with and not (use.is_index or use.becomes_float))
        else:
            is_needed = True
        if is_needed and (use.has(ARITHMETIC) or source.meta["val"].dtype == torch.int64):
            readers = {user for node in use.nodes for user in node.users if not takes_as_index(user, node)}
            for node in filter(torch_compat.schema, use.nodes | readers):
                keep_on_cpu(node)
