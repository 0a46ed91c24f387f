"""Find the buffers that one method writes to and another uses."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

from etx.graph import programs, writes
from etx.graph.builder import Builder
from etx.job.method import Method


def find(methods: Sequence[Method]) -> dict[str, dict[str, str]]:
    """Return, for each method, a mapping from its name for each shared buffer to the buffer's common name."""
    holders: dict[int, list[tuple[Method, str]]] = collections.defaultdict(list)
    for method in methods:
        module, targets = method.model.module, method.program.graph_signature.inputs_to_buffers
        used = {targets.get(node.name) for node in method.program.graph.find_nodes(op="placeholder") if node.users}
        is_graph = isinstance(module, ExportedProgram)
        for name, buffer in module.named_buffers() if is_graph else module.named_buffers(remove_duplicate=False):
            if name in used or name in method.state:
                holders[id(buffer)].append((method, name))
    shared: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for places in holders.values():
        writers = [f"{method.name}.{name}" for method, name in places if name in method.state]
        for method, name in places if writers and len({method.name for method, _ in places}) > 1 else ():
            shared[method.name][name] = writers[0]
    return dict(shared)


def mark_as_state(method: Method, names: Sequence[str]) -> Method:
    """Make the method write back, unchanged, the named buffers that it only reads, so that no step folds them."""
    if not (unwritten := [name for name in names if name not in method.state]):
        return method
    program = writes.without_writes(method.program)
    signature, output = program.graph_signature, program.graph.output_node()
    for node in program.graph.find_nodes(op="placeholder"):
        if (name := signature.inputs_to_buffers.get(node.name)) in unwritten:
            results: Any = output.args[0]
            copy = Builder(output)(torch.ops.aten.clone.default, node)
            output.args = ((copy, *results),)
            signature.output_specs.insert(0, OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(copy.name), name))
    programs.repair(program)
    return replace(method, program=program, state=method.state | set(unwritten), only_read=frozenset(unwritten))
