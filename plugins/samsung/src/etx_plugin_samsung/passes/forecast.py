"""``samsung/forecast``: which operators, in how many partitions, ENN would take. The graph is not changed."""

from __future__ import annotations

import copy
import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import etx
from etx.graph import PassResult, module_name
from etx_plugin_samsung import _compat
from etx_plugin_samsung.enn import hazards, preparation, support
from etx_plugin_samsung.passes import float_fallbacks


class _Reached(BaseException):
    """Carries the graph out of ExecuTorch's lowering, past its handlers for errors."""


class _Stop(Partitioner):
    """Has ExecuTorch prepare the graph exactly as for ENN's partitioner, and stops there."""

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return preparation.prepare(exported_program)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool] | None]:
        operators: list[Any] = [
            functools.reduce(getattr, name.split("."), torch.ops) for name in support.read().kept_whole
        ]
        return hazards.kept_whole(ep, operators)

    def partition(self, exported_program: ExportedProgram) -> Any:
        raise _Reached(exported_program)


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    shared = {id(tensor): tensor for tensor in (*program.state_dict.values(), *program.constants.values())}
    try:
        to_edge_transform_and_lower(
            copy.deepcopy(program, shared), partitioner=[_Stop()], compile_config=_compat.edge_config()
        )
    except _Reached as reached:
        context.state.setdefault("samsung", []).append(_forecast(reached.args[0], context))
    return PassResult(program, changed=False)


def _forecast(program: ExportedProgram, context: etx.Context) -> dict[str, Any]:
    program = float_fallbacks.run(program, context).program
    for finding in hazards.find(program):
        context.warn(finding.message, code="samsung/ignored-argument")
    takes = create_op_support(lambda _, node: hazards.is_taken(node))
    partitions = CapabilityBasedPartitioner(
        program.graph_module, takes, allows_single_node_partition=True
    ).propose_partitions()
    taken = {node for partition in partitions for node in partition.nodes}
    left: dict[str, list[Node]] = defaultdict(list)
    delegated: list[Node] = []
    for node in program.graph.nodes:
        is_tensor = isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
        if node.op == "call_function" and node.target is not operator.getitem and is_tensor:
            (delegated if node in taken else left[hazards.name_of(node)]).append(node)
    return {
        "partitions": len(partitions),
        "delegated": [name for name in map(hazards.name_of, delegated) if not name.startswith("quantized_decomposed.")],
        "fallback": {name: [module_name(node) for node in nodes] for name, nodes in left.items()},
    }
