"""Hide chosen nodes from any backend's partitioner, by disguising them as an operator that no backend knows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from etx._compat import executorch_compat, torch_compat
from etx.graph import module_globs
from etx.graph.builder import stays_on_cpu
from etx.graph.nodes import calls, op_name

_TAG = "delegation_tag"


@functools.cache
def _unknown_operator() -> Any:
    torch.library.define("etx::kept", "(Tensor x) -> Tensor")
    return executorch_compat.edge_operator("etx", "kept")


def is_kept(node: Node, globs: Sequence[str]) -> bool:
    return stays_on_cpu(node) or module_globs.in_modules(node, globs)


class KeepOnCpuPartitioner(Partitioner):
    """This wraps a partitioner, and hides from it the modules in ``globs`` and the nodes marked for the CPU."""

    def __init__(self, partitioner: Any, globs: Sequence[str]) -> None:
        super().__init__()
        self._partitioner, self._globs = partitioner, globs

    def _is_kept(self, node: Node) -> bool:
        # A quantize or dequantize node is never kept, so that it can go to whichever side needs it.
        is_operator = torch_compat.schema(node) is not None and "quantize" not in op_name(node)
        return is_operator and "choose_qparams" not in op_name(node) and is_kept(node, self._globs)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        transform = getattr(self._partitioner, "transform_for_pre_decomposition", None)
        return transform(exported_program) if transform else exported_program

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool] | None]:
        operators, takes = self._partitioner.ops_to_not_decompose(ep)
        return operators, lambda node: not self._is_kept(node) and (takes is None or takes(node))

    def partition(self, exported_program: ExportedProgram) -> Any:
        kept = {node: node.target for node in calls(exported_program.graph_module) if self._is_kept(node)}
        for node in kept:
            node.target = _unknown_operator()
        try:
            result = self._partitioner(exported_program)
        finally:
            for node, target in kept.items():
                node.target = target
        for tag in {node.meta[_TAG] for node in kept if _TAG in node.meta}:
            _split(result, tag, set(kept))
        return result


def _split(result: Any, tag: str, kept: set[Node]) -> None:
    """Split a partition at each kept node. This is needed if a partitioner takes even unknown operators."""
    spec, part = result.partition_tags.pop(tag), 0
    for node in result.tagged_exported_program.graph.nodes:
        part += node in kept
        if node.meta.get(_TAG) == tag:
            del node.meta[_TAG]
            is_unpacking = torch_compat.schema(node) is None and any(source in kept for source in node.all_input_nodes)
            if node.op == "call_function" and node not in kept and not is_unpacking:
                node.meta[_TAG] = f"{tag}_{part}"
                result.partition_tags[f"{tag}_{part}"] = spec
