"""Find the methods that share a layer's weight, which the program stores only once."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Sequence

from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph.constants import Constants
from etx.graph.nodes import op_name, short_name
from etx.graph.writes import written
from etx.job.method import Method

_LAYERS = ("linear", "addmm", "mm", "matmul", "t", "conv1d", "conv2d")
_COMPARED_VALUES = 256


def find(methods: Sequence[Method]) -> frozenset[str]:
    """Return the methods that share a weight. Values are compared, as each method has its own copy of the module."""
    holders: dict[Hashable, set[str]] = collections.defaultdict(set)
    for method in methods if len(methods) > 1 else ():
        for weight in _weights(method.program):
            holders[weight].add(method.name)
    return frozenset(name for names in holders.values() if len(names) > 1 for name in names)


def _weights(program: ExportedProgram) -> Iterator[Hashable]:
    live: set[Node] = set()
    for node in reversed(program.graph.nodes):
        if node.op == "output" or not live.isdisjoint(node.users) or written(node):
            live.add(node)
    for node, value in Constants(program).items():
        if value.dim() > 1 and any(user in live and _takes_weight(user, node) for user in node.users):
            yield value.shape, tuple(value.reshape(-1)[:_COMPARED_VALUES].tolist())


def _takes_weight(user: Node, node: Node) -> bool:
    return short_name(user) in _LAYERS or ("dequantize" in op_name(user) and user.args[0] is node)
