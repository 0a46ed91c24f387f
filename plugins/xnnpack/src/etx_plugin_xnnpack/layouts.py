"""Merge the transposes that follow each other in a lowered partition. XNNPACK would run each of them."""

from __future__ import annotations

from typing import Any

from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import XNNGraph, XNNStaticTranspose


def merge_transposes(graph: XNNGraph) -> None:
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


def _inputs(node: Any) -> dict[str, int]:
    return {name: value for name, value in vars(node).items() if name.endswith("_id") and not name.startswith("output")}


def _encoding(graph: XNNGraph, identifier: int) -> Any:
    value = graph.xvalues[identifier].xvalue_union
    return getattr(value, "tensor_value", value).datatype, getattr(value, "quant_params", None)
