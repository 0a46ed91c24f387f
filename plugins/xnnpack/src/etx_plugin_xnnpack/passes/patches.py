"""``xnnpack/patches``: a float convolution as a plain matrix product.

On processors with AVX2 and no AVX-512, the convolution kernel in ExecuTorch's wheels has 40% of the rate of its
matrix product. Elsewhere the copy of the windows is a loss, so by default only layers with so many filters that it
costs them little are rewritten.
"""

from __future__ import annotations

import functools
import math

import torch
from torch.export import ExportedProgram
from torch.fx import Graph

import etx
from etx_plugin_xnnpack import layers, unfolding
from etx_plugin_xnnpack.builder import arguments, shape
from etx_plugin_xnnpack.constants import Constants
from etx_plugin_xnnpack.rewriting import replace, rewrite

aten = torch.ops.aten
_FEWEST_FILTERS = {"any": 256, "avx2": 32}
# Larger windows would leave the processor's cache, and raise the program's memory.
_MOST_BYTES = 8 << 20
_FORMS = {aten.conv1d.default: unfolding.sequence, aten.conv2d.default: unfolding.image}


def run(program: ExportedProgram, context: etx.Context) -> ExportedProgram:
    fewest = _FEWEST_FILTERS[getattr(context.options, "cpu", "any")]
    return rewrite(functools.partial(_unfold, fewest))(program, context)


def _unfold(fewest: int, graph: Graph, constants: Constants) -> None:
    for node in [node for node in graph.nodes if node.target in _FORMS]:
        given, found = arguments(node), layers.parts(node, constants)
        # Under dynamic shapes, slices leave the delegate.
        if found is None or not all(isinstance(size, int) for size in (*shape(node), *shape(given["input"]))):
            continue
        weight = found[0]
        if (
            weight.dim() == len(shape(node))
            and given["groups"] == max(given["dilation"]) == 1
            and len(weight) >= fewest
            and math.prod(weight.shape[2:]) * math.prod(given["stride"]) > 1
            and 0 < math.prod(shape(node)) // len(weight) * weight[0].nbytes <= _MOST_BYTES
        ):
            replace(node, _FORMS[node.target](node, weight, constants))
