"""Group the nodes that Core ML takes into as few partitions as their dependencies allow."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import WhyNoPartitionReporter, tag_constant_data
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import get_mark
from etx_plugin_coreml import _compat, host, marks
from etx_plugin_coreml.lowering import nodes, rules
from etx_plugin_coreml.lowering.trial import Trials
from etx_plugin_coreml.options import Options

aten = torch.ops.aten
_TAG = "delegation_tag"
# Core ML has an operator for each of these, or ``rewrites`` a form that is safe in float16.
_WHOLE = [
    *(aten.linear.default, aten.matmul.default, aten.rms_norm.default, aten.instance_norm.default, aten.pad.default),
    *(aten.silu.default, aten.hardswish.default, aten.hardsigmoid.default, aten.softplus.default, aten.mish.default),
    *(aten.pixel_shuffle.default, aten.pixel_unshuffle.default),
    *(aten.upsample_bilinear2d.vec, aten.upsample_nearest2d.vec),
]


class CoreMLPartitioner(Partitioner):
    """ExecuTorch's own partitioner asks only for an operator's name, and lets any value cross a partition's edge."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool]]:
        trials = Trials({}, self._options.target)

        def stays_whole(node: Node) -> bool:
            """Most of these have no kernel for the CPU, so one stays whole only if Core ML is sure to take it."""
            sources = [source for source in node.all_input_nodes if not nodes.is_attached(source)]
            if node.target not in _WHOLE or any(rules.is_flat(x) for item in sources for x in nodes.tensors(item)):
                return False
            is_plain = node.target is aten.linear.default and node.meta["val"].dtype == torch.float32
            return not (rules.refusal(node) if is_plain else trials.refusal(node))

        return list(_WHOLE), stays_whole

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        graph, signature = exported_program.graph, exported_program.graph_signature
        updated = signature.buffers_to_mutate.values()
        stored = {spec.arg.name for spec in signature.input_specs if spec.target and spec.target not in updated}
        constants = {node for node in graph.find_nodes(op="placeholder") if node.name in stored}
        calls = [node for node in graph.nodes if node.op == "call_function"]
        refused = {node: reason for node in calls if (reason := rules.refusal(node))}
        while more := _refusals_at_edges(groups := _group(calls, refused), constants):
            refused |= more
        reporter = WhyNoPartitionReporter()
        for node, reason in refused.items():
            reporter.report_reject(node, reason)
        for node, group in groups.items():
            node.meta[_TAG] = f"coreml_{group}"
        tag_constant_data(exported_program)
        _take_state({x: new for x, new in nodes.updates(exported_program).items() if get_mark(x, marks.STATE)}, groups)
        spec = DelegationSpec(host.BACKEND, _compat.compile_specs(self._options.compute_units))
        return PartitionResult(exported_program, {node.meta[_TAG]: spec for node in groups})


def _group(calls: list[Node], refused: Mapping[Node, str]) -> dict[Node, int]:
    """Return each node's partition, which is the number of times that the CPU later hands a value back to Core ML.

    A node thus runs as late as it can, and a size or a weight is in the partition that reads it.
    """
    levels: dict[Node, int] = {}
    groups: dict[Node, int] = {}
    for node in reversed(calls):
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        is_taken = source not in refused and not (nodes.is_attached(node) and groups.keys().isdisjoint(node.users))
        levels[node] = max((levels.get(user, 0) + (user in groups and not is_taken) for user in node.users), default=0)
        if is_taken:
            groups[node] = levels[node]
    return {node: groups[node.args[0] if node.target is operator.getitem else node] for node in calls if node in groups}  # type: ignore[index]


def _refusals_at_edges(groups: Mapping[Node, int], constants: set[Node]) -> dict[Node, str]:
    """Return the nodes that must leave their partitions, because of what would enter or leave those."""
    found, varying, members = {}, set[Node](), collections.defaultdict(list)
    for node, group in groups.items():
        members[group].append(node)
        outside = [x for x in node.all_input_nodes if groups.get(x) != group and x not in constants]
        if outside or varying.intersection(node.all_input_nodes):
            varying.add(node)
        is_output = any(groups.get(user) != group for user in node.users)
        if reason := next(filter(None, map(rules.refusal_to_pass, [*outside, *[node] * is_output])), None):
            found[node] = reason
        elif is_output and node not in varying:
            found[node] = "it gives a constant that is read outside Core ML"
    for calls in members.values():
        if all(nodes.kind(node) in nodes.RESHAPES or nodes.is_size(node) for node in calls):
            found |= dict.fromkeys(calls, "its partition would only change shapes")
    return {node.all_input_nodes[0] if node.target is operator.getitem else node: why for node, why in found.items()}


def _take_state(updates: Mapping[Node, Node], groups: Mapping[Node, int]) -> None:
    """Hand each buffer to its partition, if nothing outside that reads its old or its new value.

    A Core ML model must have an output, so a partition that only updates buffers gets none of them.
    """
    others = (node for node in groups if node not in updates.values())
    with_output = {groups[node] for node in others if any(groups.get(user) != groups[node] for user in node.users)}
    for buffer, update in updates.items():
        output = buffer.graph.output_node()
        readers = [*buffer.users, *(user for user in update.users if user is not output)]
        is_returned = list(output.args[0]).count(update) > 1  # type: ignore[arg-type]
        if groups.get(update) in with_output and buffer.users and not is_returned:
            if all(groups.get(reader) == groups[update] for reader in readers):
                buffer.meta[_TAG] = update.meta[_TAG]
