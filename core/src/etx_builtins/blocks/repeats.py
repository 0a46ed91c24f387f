"""Cut a graph into blocks, and find those that differ only in their weights, as a transformer's layers do."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from etx.graph import module_globs
from etx.graph.nodes import arguments, op_name

_OWN = ("scale", "quant_min", "quant_max")


@dataclass(frozen=True)
class Block:
    """A group of nodes that can run one after another. Blocks with an equal ``form`` correspond node by node."""

    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    form: Hashable


def blocks_of(graph: Graph, describe: Callable[[Node], Hashable]) -> list[Block]:
    """Cut the graph into blocks, and return them in order. Neighbours whose form occurs at most twice are merged.

    ``describe`` returns anything else that must be equal in corresponding nodes and inputs.
    """
    runs = [part for run in _runs(graph) for part in _split_off_shared(run) if part]
    blocks = [_block(run, describe) for run in runs]
    counts = collections.Counter(block.form for block in blocks)
    result = []
    for is_repeated, group in itertools.groupby(blocks, lambda block: counts[block.form] > 2):
        found = list(group)
        result += found if is_repeated else [_block([node for block in found for node in block.nodes], describe)]
    return result


def _runs(graph: Graph) -> list[list[Node]]:
    """Split the graph's operators into runs. A run is one item of a module list, or what lies between two items."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    owners: dict[Node, str | None] = {}
    for node in reversed(nodes):
        readers = [user for user in node.users if user in owners]
        # A partitioner judges a layer together with the quantize and dequantize nodes before it.
        is_conversion = "quantize" in op_name(node) or "qparams" in op_name(node) or node.target is operator.getitem
        owners[node] = owners[min(readers)] if is_conversion and readers else _layer_path(node)
    runs: list[list[Node]] = []
    for node in nodes:
        if not runs or (owners[node] != owners[runs[-1][0]] and node.target is not operator.getitem):
            runs.append([])
        runs[-1].append(node)
    return runs


def _split_off_shared(run: list[Node]) -> tuple[list[Node], list[Node]]:
    """Split a run into the nodes that serve the whole model, and the rest.

    The first layer may also check sizes, and compute values that all other layers read. Without those nodes, it has the
    same form as the other layers.
    """
    inside, shared = set(run), set[Node]()
    for node in reversed(run):
        readers = {_layer_path(user) for user in node.users if user not in inside} - {None}
        is_check = not node.users and node.meta.get("val") is None
        if len(readers) > 1 or is_check or shared.intersection(node.users):
            shared.update([node, *(user for user in node.users if user.target is operator.getitem)])
    return [node for node in run if node in shared], [node for node in run if node not in shared]


def _layer_path(node: Node) -> str | None:
    """Return the path of the outermost numbered module that the node belongs to, such as ``layers.3``."""
    return next((path for path in module_globs.module_paths(node) if path.rpartition(".")[2].isdigit()), None)


def _block(nodes: Sequence[Node], describe: Callable[[Node], Hashable]) -> Block:
    inside = set(nodes)
    inputs = list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside))
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    numbers = {node: f"%{number}" for number, node in enumerate([*inputs, *nodes])}
    form = (
        tuple((describe(node), _describe_value(node)) for node in inputs),
        # Compared as text, 1, 1.0 and True differ, as they do for an operator.
        tuple(
            (describe(n), n.target, repr(torch.fx.map_arg((_form_of_arguments(n), n.kwargs), numbers.get)))
            for n in nodes
        ),
        tuple(numbers[node] for node in outputs),
    )
    return Block(nodes, inputs, outputs, form)


def own_numbers(node: Node) -> dict[int, Any]:
    """Return the arguments, by their place, that may differ between blocks of one form: a conversion's scale and range.

    Converting a graph to the Edge dialect leaves those as they are.
    """
    names = list(arguments(node)) if op_name(node).startswith("quantized_decomposed.") else []
    given = zip(names, node.args, strict=False)
    return {names.index(name): value for name, value in given if name in _OWN and not isinstance(value, Node)}


def _form_of_arguments(node: Node) -> list[Any]:
    own = own_numbers(node)
    return [None if place in own else value for place, value in enumerate(node.args)]


def _describe_value(node: Node) -> str:
    value = node.meta.get("val")
    return repr((value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else value)
