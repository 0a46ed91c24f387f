"""``xnnpack/layer-norm``: layer norm, RMS norm and a mean over the last axis, in operators that XNNPACK runs.

Left to a portable kernel, each cuts the partition in two and runs on one thread. The mean is a linear with one
output, which is three times as fast as XNNPACK's pooling. The pass runs after quantization, so that stays float.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from etx_plugin_xnnpack.builder import Builder, arguments, shape
from etx_plugin_xnnpack.constants import Constants
from etx_plugin_xnnpack.rewriting import replace, rewrite

aten = torch.ops.aten


@rewrite
def run(graph: Graph, constants: Constants) -> None:
    @functools.cache
    def filled(value: float, *sizes: int) -> Node:
        return constants.add("mean", torch.full(sizes, value), node)

    for node in list(graph.nodes):
        if node.target not in (aten.layer_norm.default, aten.rms_norm.default, aten.mean.dim):
            continue
        given: dict[str, Any] = arguments(node)
        x: Any = node.args[0]
        if len(shape(x)) < 2 or not isinstance(width := shape(x)[-1], int) or not width:
            continue
        if {x.meta["val"].dtype, node.meta["val"].dtype} != {torch.float32}:
            continue
        add = Builder(node)
        if node.target is not aten.mean.dim:
            if len(given["normalized_shape"]) == 1:
                replace(node, _norm(add, given, filled, centred=node.target is aten.layer_norm.default))
        elif given["keepdim"] and list(given["dim"] or ()) in ([-1], [len(shape(x)) - 1]):
            replace(node, add(aten.linear.default, x, filled(1 / width, 1, width)))


def _norm(add: Builder, given: dict[str, Any], filled: Callable[..., Node], centred: bool) -> Node:
    x, width = given["input"], shape(given["input"])[-1]
    eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    average = filled(1 / width, 1, width)
    if centred:
        x = add(aten.sub.Tensor, x, add(aten.linear.default, x, average))
    variance = add(aten.linear.default, add(aten.pow.Tensor_Scalar, x, 2), average, filled(eps, 1))
    x = add(aten.mul.Tensor, x, add(aten.rsqrt.default, variance))
    for name, operator in (("weight", aten.mul.Tensor), ("bias", aten.add.Tensor)):
        x = x if given.get(name) is None else add(operator, x, given[name])
    return x
