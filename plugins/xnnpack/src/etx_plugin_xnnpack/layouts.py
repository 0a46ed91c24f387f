"""Merge the transposes that follow each other in a lowered partition. XNNPACK would run each of them."""

from __future__ import annotations

import collections
from typing import Any

from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import XNNConvert, XNNGraph, XNNStaticTranspose


def merge_transposes(graph: XNNGraph) -> None:
    _convert_between(graph)
    transposes: dict[int, Any] = {}
    renamed: dict[int, int] = {}
    for node in (item.xnode_union for item in graph.xnodes):
        for field, value in _inputs(node).items():
            setattr(node, field, renamed.get(value, value))
        if not isinstance(node, XNNStaticTranspose):
            continue
        if (earlier := transposes.get(node.input_id)) is not None:
            node.input_id, node.perm = earlier.input_id, [earlier.perm[axis] for axis in node.perm]
        if _encoding(graph, node.input_id) == _encoding(graph, node.output_id):
            transposes[node.output_id] = node
            if list(node.perm) == sorted(node.perm):
                renamed[node.output_id] = node.input_id
    read = {*graph.output_ids, *(value for item in graph.xnodes for value in _inputs(item.xnode_union).values())}
    graph.xnodes = [
        item
        for item in graph.xnodes
        if not isinstance(item.xnode_union, XNNStaticTranspose) or item.xnode_union.output_id in read
    ]


def _convert_between(graph: XNNGraph) -> None:
    """A conversion between two transposes that cancel, as of an image that came channels last, needs neither."""
    nodes = [item.xnode_union for item in graph.xnodes]
    makers = {getattr(node, "output_id", None): node for node in nodes}
    reads = collections.Counter([*graph.output_ids, *(value for node in nodes for value in _inputs(node).values())])
    for item in list(graph.xnodes):
        second = item.xnode_union
        convert = makers.get(second.input_id) if isinstance(second, XNNStaticTranspose) else None
        first = makers.get(convert.input_id) if isinstance(convert, XNNConvert) else None
        if convert is None or not isinstance(first, XNNStaticTranspose) or reads[second.input_id] > 1:
            continue
        is_plain = all(_encoding(graph, node.input_id) == _encoding(graph, node.output_id) for node in (first, second))
        if is_plain and [first.perm[axis] for axis in second.perm] == sorted(first.perm):
            convert.input_id, convert.output_id = first.input_id, second.output_id
            makers[second.output_id] = convert
            graph.xnodes = [other for other in graph.xnodes if other is not item]


def _inputs(node: Any) -> dict[str, int]:
    return {name: value for name, value in vars(node).items() if name.endswith("_id") and not name.startswith("output")}


def _encoding(graph: XNNGraph, identifier: int) -> Any:
    value = graph.xvalues[identifier].xvalue_union
    return getattr(value, "tensor_value", value).datatype, getattr(value, "quant_params", None)
