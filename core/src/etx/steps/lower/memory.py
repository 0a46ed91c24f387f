"""Decide where a program's state and inputs are placed in memory."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from etx._compat import executorch_compat
from etx.errors import ExportError
from etx.job.method import Method


def planned(config: Any, methods: Sequence[Method], programs: dict[str, ExportedProgram]) -> Any:
    """Return a copy of the recipe's backend configuration with memory planning set up. This edits ``programs``."""
    config = copy.copy(config) if config else ExecutorchBackendConfig()
    for program in programs.values():
        signature = program.graph_signature
        for node in program.graph.find_nodes(op="placeholder"):
            if signature.inputs_to_buffers.get(node.name) in signature.buffers_to_mutate.values():
                executorch_compat.keep_initial_value(node)
    group, usual = methods[0].group if methods else None, config.memory_planning_pass
    if group and group.shared:
        if not isinstance(usual, MemoryPlanningPass):
            raise ExportError(
                "The methods share state, and the recipe plans each one's memory apart.",
                "Give the recipe one MemoryPlanningPass.",
                code="unsupported-model",
            )
        for method in methods:
            _drop_writes(programs[method.name], method.only_read)
            _rename_buffers(programs[method.name], method)
        config.memory_planning_pass = _changed(usual, share_mutable_buffers=True)
    elif any(method.reads_inputs_in_place for method in methods) and isinstance(usual, MemoryPlanningPass):
        own = {item.name: _changed(usual, alloc_graph_input=False) for item in methods if item.reads_inputs_in_place}
        config.memory_planning_pass = dict.fromkeys(programs, usual) | own
    return config


def _changed(planning: Any, **settings: bool) -> Any:
    result = copy.copy(planning)
    vars(result).update(settings, state=MemoryPlanningPass().state)
    return result


def _drop_writes(program: ExportedProgram, names: frozenset[str]) -> None:
    output, specs = program.graph.output_node(), program.graph_signature.output_specs
    results: Any = output.args[0]
    pairs = zip(results, specs, strict=True)
    kept = [(node, spec) for node, spec in pairs if spec.kind != OutputKind.BUFFER_MUTATION or spec.target not in names]
    output.args, specs[:] = (tuple(node for node, _ in kept),), [spec for _, spec in kept]
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()


def _rename_buffers(program: ExportedProgram, method: Method) -> None:
    """Give only shared buffers a common name, because ExecuTorch merges same-named buffers across methods."""
    signature, shared = program.graph_signature, method.group.shared.get(method.name, {})
    names = {name: shared.get(name, f"{method.name}.{name}") for name in signature.buffers}
    for store in (program.state_dict, program.constants):
        store.update({new: store.pop(old) for old, new in names.items() if old in store})
    for spec in (*signature.input_specs, *signature.output_specs):
        spec.target = names.get(spec.target, spec.target)
