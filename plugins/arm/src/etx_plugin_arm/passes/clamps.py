"""Keep a clamp after a convolution when the range of its output does not do the clamping.

Arm's quantizer leaves no conversion between the two, and lowering then drops the clamp, trusting the output's
range to start at zero. Where that range is shared, say with the other inputs of a concatenation, negative values
pass, or the clamp is left to the CPU. With a conversion between them it is an ordinary TOSA CLAMP, which Vela
merges into the convolution.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import Builder, arguments
from etx_plugin_arm import _compat

_QUANTIZE = _compat.edge.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = _compat.edge.quantized_decomposed.dequantize_per_tensor.default
_CLAMPS = (_compat.edge.aten.relu.default, _compat.edge.aten.hardtanh.default)
_WEIGHTED = (_compat.edge.aten.convolution.default, _compat.edge.aten.linear.default)


def keep_needed_clamps(method: str, program: ExportedProgram) -> ExportedProgram:
    return _separated(program, _CLAMPS, _WEIGHTED)


def keep_needed_clamps_for_cortex_m(program: ExportedProgram) -> ExportedProgram:
    """Its quantizer joins more pairs."""
    sums = (_compat.edge.aten.add.Tensor, _compat.edge.aten.sub.Tensor)
    return _separated(program, (*_CLAMPS, _compat.edge.aten.clamp.default), (*_WEIGHTED, *sums))


def _separated(program: ExportedProgram, clamps: Sequence[Any], sources: Sequence[Any]) -> ExportedProgram:
    for node in list(program.graph.nodes):
        if node.target not in clamps or node.args[0].target not in sources:
            continue
        quantize = next(iter(node.users), None)
        if quantize is None or quantize.target is not _QUANTIZE or _is_implied(node, *quantize.args[1:5]):
            continue
        add = Builder(node)
        node.update_arg(0, add(_DEQUANTIZE, add(_QUANTIZE, node.args[0], *quantize.args[1:]), *quantize.args[1:]))
    return program


def _is_implied(clamp: Node, scale: float, zero_point: int, low: int, high: int) -> bool:
    least, most = list(arguments(clamp).values())[1:] or (0, None)
    is_low = least is None or round(least / scale) + zero_point <= low
    return is_low and (most is None or round(most / scale) + zero_point >= high)
