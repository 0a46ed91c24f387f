"""Group the operators that the NPU can run into as few partitions as the rest of the graph allows."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import WhyNoPartitionReporter, tag_constant_data
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import is_float, is_tensor, op_name, shape, stays_on_cpu
from etx_plugin_qualcomm import _compat, operators
from etx_plugin_qualcomm.lowering import encodings, support
from etx_plugin_qualcomm.lowering.backend import EtxQnnBackend
from etx_plugin_qualcomm.lowering.graph import MOST_AXES
from etx_plugin_qualcomm.native import compiler

aten = torch.ops.aten
_KEPT_WHOLE = [
    aten.linear.default,
    aten.hardswish.default,
    aten.hardsigmoid.default,
    aten.prelu.default,
    aten.rms_norm.default,
    aten.reflection_pad2d.default,
]
_KEPT_NAMES = set(map(str, _KEPT_WHOLE))
_TAG = "delegation_tag"
_MOVES = {*operators.VIEWS, "cast"}


class QualcommPartitioner(Partitioner):
    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool]]:
        """Keep whole the operators that the NPU has and ExecuTorch would split, unless they will stay on the CPU."""
        given = {spec.arg.name for spec in ep.graph_signature.input_specs if not spec.target}

        def keeps(node: Node) -> bool:
            if op_name(node) not in _KEPT_NAMES or support.refusal(node) or stays_on_cpu(node):
                return False
            tensors = [item.meta["val"] for item in (node, *node.all_input_nodes)]
            is_plain = all(
                x.dtype == torch.float32 and all(type(size) is int and size for size in x.shape) for x in tensors
            )
            _, *others = (
                item.all_input_nodes[0] if encodings.is_dequantize(item) else item for item in encodings.operands(node)
            )
            is_layer = all(item.op == "placeholder" and item.name not in given for item in others)
            return is_plain and is_layer

        return _KEPT_WHOLE, keeps

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        calls = [node for node in exported_program.graph.nodes if node.op == "call_function"]
        reasons = {node: reason for node in calls if (reason := support.refusal(node))}
        while more := _further_refusals(calls, stages := _stages(calls, reasons)):
            reasons |= more
        specs = _compat.compile_specs(compiler.target().options)
        tags = {}
        for node, stage in stages.items():
            tags[tag := f"qualcomm_{stage}"] = DelegationSpec(EtxQnnBackend.__name__, specs)
            for item in (
                node,
                *(
                    source
                    for source in node.all_input_nodes
                    if support.is_stored(source) and source.op != "placeholder"
                ),
            ):
                item.meta[_TAG] = tag
        reporter = WhyNoPartitionReporter()
        for node, reason in reasons.items():
            support.refuse(node, reason)
            if _TAG not in node.meta and not stays_on_cpu(node):
                reporter.report_reject(node, reason)
        tag_constant_data(exported_program)
        return PartitionResult(exported_program, tags)


def _stages(calls: Sequence[Node], refused: dict[Node, str]) -> dict[Node, int]:
    """Return the partition of each node on the NPU. The CPU and the NPU take turns, and each node runs at once."""
    turns: dict[Node, int] = {}
    for node in calls:
        earliest = max((turns.get(source, 0) for source in node.all_input_nodes), default=0)
        is_on_npu = turns.get(node.args[0], 0) % 2 if op_name(node) == "getitem" else node not in refused  # type: ignore[arg-type]
        turns[node] = earliest + (earliest % 2 != is_on_npu)
    return {node: turn // 2 for node, turn in turns.items() if turn % 2}


def _further_refusals(calls: Sequence[Node], stages: dict[Node, int]) -> dict[Node, str]:
    """Return the nodes that the NPU could run, and that must not be where the partitions would meet."""
    found: dict[Node, str] = {}
    computed: set[Node] = set()
    for node in stages:
        if operators.kind(node) not in _MOVES or not computed.isdisjoint(node.all_input_nodes):
            computed.add(node)
    for node in reversed([node for node in calls if node in stages and op_name(node) != "getitem"]):
        outside = [x for x in node.all_input_nodes if stages.get(x) != stages[node] and not support.is_stored(x)]
        if any(is_tensor(source) and len(shape(source)) > MOST_AXES for source in outside):
            found[node] = f"a partition takes no input of over {MOST_AXES} dimensions"
        elif node not in computed and any(user not in stages or user in found for user in node.users):
            found[node] = "it only moves values that the CPU reads, which the NPU would round"
    if found:
        return found
    members = collections.defaultdict(list)
    for node, stage in stages.items():
        members[stage].append(node)
    for nodes in members.values():
        if all(operators.kind(node) in _MOVES or (is_tensor(node) and not is_float(node)) for node in nodes):
            found |= dict.fromkeys(nodes, "its partition would compute no floats")
    return found
