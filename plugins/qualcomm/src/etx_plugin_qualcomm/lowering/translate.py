"""Translate a partition of the Edge graph, or a single operator of it, into operators of QNN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch.fx import Node

from etx.graph import Constants, shape
from etx_plugin_qualcomm import _compat, operators
from etx_plugin_qualcomm.lowering import axes, layers, pointwise
from etx_plugin_qualcomm.lowering.calls import Call
from etx_plugin_qualcomm.lowering.graph import MOST_AXES, QnnGraph, Value
from etx_plugin_qualcomm.options import Soc
from etx_plugin_qualcomm.records import Operator

_TRANSLATIONS: dict[str, Callable[[Call], Value]] = {
    **dict.fromkeys(operators.FUNCTIONS, pointwise.function),
    **dict.fromkeys(operators.ARITHMETIC, pointwise.arithmetic),
    **dict.fromkeys(operators.COMPARISONS, pointwise.comparison),
    **dict.fromkeys(operators.LOGIC, pointwise.logic),
    **dict.fromkeys(operators.REDUCTIONS, axes.reduction),
    **dict.fromkeys(["prelu", "leaky_relu"], pointwise.prelu),
    **dict.fromkeys(["view", "clone"], axes.view),
    **dict.fromkeys(["slice", "select"], axes.slice_),
    **dict.fromkeys(["pad", "reflection_pad2d"], axes.pad),
    "softmax": axes.softmax,
    **dict.fromkeys(["max_pool2d", "avg_pool2d"], axes.pool),
    **dict.fromkeys(["upsample_nearest2d", "upsample_bilinear2d"], axes.resize),
    **dict.fromkeys(["layer_norm", "rms_norm"], layers.layer_norm),
    "group_norm": layers.group_norm,
    "linear": layers.linear,
    "convolution": layers.convolution,
    "product": layers.product,
    "clamp": pointwise.clamp,
    "where": pointwise.where,
    "cast": pointwise.cast,
    "getitem": axes.first_result,
    "permute": axes.permute,
    "expand": axes.expand,
    "cat": axes.cat,
    "embedding": axes.embedding,
    "index_select": axes.index_select,
}


def translate(
    inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node], constants: Constants, soc: Soc
) -> tuple[list[Operator], dict[str, Node]]:
    """Return QNN's operators for ``nodes``, and the node that each operator's name stands for.

    This raises ``UnsupportedError`` if the NPU cannot run one of the nodes.
    """
    graph, values, origins = QnnGraph(soc), dict[Node, Value](), dict[str, Node]()
    for node in inputs:
        sizes = shape(node)
        # A partition never has an input of too many axes. An operator that is being checked alone may.
        value = graph.input(sizes if len(sizes) <= MOST_AXES else (math.prod(sizes),), node.meta["val"].dtype)
        values[node] = Value.of(value.node, sizes, None)
    for node in nodes:
        values[node] = _TRANSLATIONS[operators.kind(node)](Call(node, graph, values, constants))
        for made in reversed(graph.module.graph.nodes):
            if made.name in origins:
                break
            origins[made.name] = node
    results = [(values[node], Call(node, graph, values, constants).result.dtype) for node in outputs]
    return _compat.build(graph.finish(results)), origins
