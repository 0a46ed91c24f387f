"""XNNPACK's partitioner, with the fewest partitions and in linear time.

ExecuTorch decides which nodes XNNPACK takes. It then tries to merge every pair of them, which for a deep network
takes longer than the rest of the export.
"""

from __future__ import annotations

from collections import defaultdict

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import Partition

from etx.graph import is_tensor, op_name, shape
from etx_plugin_xnnpack.workarounds import casts, dynamic_slices, halves, means

_MOST_AXES = 6
_MOVES = ("aten.slice_copy.Tensor", "aten.permute_copy.default", "aten.view_copy.default")


class Partitioner(XnnpackPartitioner):
    def __init__(self) -> None:
        super().__init__()
        for config in (dynamic_slices.Config, casts.Config, halves.Config, means.Config):
            self.target_partitioner_configs[config.target_name] = config()
        # It takes a maximum along any axis of an image, and lowering then fails on two of the four.
        del self.target_partitioner_configs["max.dim"]

    def get_matched_nodes_from_configs(self, ep: ExportedProgram) -> list[list[Node]]:
        return [group for group in super().get_matched_nodes_from_configs(ep) if all(map(_has_few_axes, group))]

    def generate_partitions(self, ep: ExportedProgram) -> list[Partition]:
        groups = self.get_matched_nodes_from_configs(ep)
        group_of = {node: index for index, group in enumerate(groups) for node in group}
        levels = _levels(list(ep.graph.nodes), group_of, len(groups))
        if levels is None:
            return super().generate_partitions(ep)
        _sink_moves(groups, group_of, levels)
        members = defaultdict(list)
        for node in ep.graph.nodes:
            if node in group_of:
                members[levels[group_of[node]]].append(node)
        return [Partition(level, nodes) for level, nodes in sorted(members.items())]


def _has_few_axes(node: Node) -> bool:
    """ExecuTorch takes tensors of more axes than XNNPACK has, and the program then fails to load."""
    return all(len(shape(item)) <= _MOST_AXES for item in (node, *node.all_input_nodes) if is_tensor(item))


def _sink_moves(groups: list[list[Node]], group_of: dict[Node, int], levels: list[int]) -> None:
    """Put each node that only moves data into the first partition that reads it.

    Its result then needs no planned memory, and is read while a cache still has it. XNNPACK also drops a transpose that
    only a product reads, as of the keys that an encoder has given.
    """
    alone = (group[0] for group in groups if len(group) == 1 and op_name(group[0]) in _MOVES)
    for node in sorted(alone, reverse=True):
        # The whole of a delegated tensor would have to be kept for a slice of it.
        is_part = op_name(node) == _MOVES[0] and node.args[0] in group_of
        if node.users and not is_part and all(user in group_of for user in node.users):
            levels[group_of[node]] = min(levels[group_of[user]] for user in node.users)


def _levels(nodes: list[Node], group_of: dict[Node, int], count: int) -> list[int] | None:
    """For each group, how many times the data has left the delegate on its way there. None if a group is on a cycle."""
    levels, ready = [0] * count, dict[Node, int]()
    for _ in range(count + 1):  # A group's later node may raise it after its first was read, which is rare.
        settled, seen = True, set[int]()
        for node in nodes:
            inputs = [source for source in node.all_input_nodes if source.op != "placeholder"]
            if node not in group_of:
                ready[node] = max((levels[group_of[s]] + 1 if s in group_of else ready[s] for s in inputs), default=0)
            elif node.op != "placeholder":
                level = max((levels[group_of[s]] if s in group_of else ready[s] for s in inputs), default=0)
                if level > levels[group_of[node]]:
                    levels[group_of[node]] = level
                    settled &= group_of[node] not in seen
            seen.update(group_of[s] for s in inputs if s in group_of and group_of[s] != group_of.get(node))
        if settled:
            return levels
    return None
