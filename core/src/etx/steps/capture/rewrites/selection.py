"""Selection by a mask, and by the positions that a ranking has given, as ``index_select``.

That copies whole rows, and all that one mask selects then has one count, which is much quicker to trace.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from etx import _compat
from etx.graph import writes
from etx.graph.builder import Builder
from etx.graph.nodes import is_tensor, op_name, shape
from etx.steps.capture.rewrites import suppression

aten = torch.ops.aten


def use_index_select(graph: Graph) -> bool:
    places: dict[Node, Node] = {}
    nodes = [node for node in graph.find_nodes(op="call_function", target=aten.index.Tensor) if _is_selection(node)]
    for node in nodes:
        add, (source, (*skipped, index)) = Builder(node), list[Any](node.args)
        if index.meta["val"].dtype == torch.bool:
            if index not in places or any(index in writes.written(user) for user in index.users):
                places[index] = add(aten.reshape.default, add(aten.nonzero.default, index), [-1])
            index = places[index]
        if _compat.size_range(shape(source)[len(skipped)])[0]:
            new = add._unevaluated(aten.index_select.default, (source, len(skipped), index), {})
        else:  # The runtime's index_select refuses an empty tensor.
            new = add._unevaluated(aten.index.Tensor, (source, [*skipped, index]), {})
        new.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(new)
        graph.erase_node(node)
    return bool(nodes)


def _is_selection(node: Node) -> bool:
    *skipped, index = list[Any](node.args)[1]
    if any(skipped) or not is_tensor(index) or len(shape(index)) != 1:
        return False
    return _compat.depends_on_values(node.meta["val"]) and (index.meta["val"].dtype == torch.bool or _is_from_0(index))


def _is_from_0(node: Any) -> bool:
    """``index_select`` takes no position that counts from the end."""
    while node.target is aten.slice.Tensor:
        node = node.args[0]
    is_ranking = node.target is operator.getitem and op_name(node.args[0]).startswith(("aten.topk.", "aten.sort."))
    return node.meta["val"].dtype == torch.int64 and (
        op_name(node) in suppression.NAMES or (is_ranking and node.args[1] == 1)
    )
