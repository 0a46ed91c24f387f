"""Keep a clamp after a convolution when the range of its output does not do the clamping.

Arm's quantizer leaves no conversion between the two, and lowering then drops the clamp, trusting the output's
range to start at zero. Where that range is shared, say with the other inputs of a concatenation, negative values
pass, or the clamp is left to the CPU. With a conversion between them it is an ordinary TOSA CLAMP, which Vela
merges into the convolution.
"""

from __future__ import annotations

from typing import Any

from executorch.exir.dialects._ops import ops
from torch.export import ExportedProgram

_QUANTIZE = ops.edge.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = ops.edge.quantized_decomposed.dequantize_per_tensor.default
_CLAMPS = (ops.edge.aten.relu.default, ops.edge.aten.hardtanh.default)
_WEIGHTED = (ops.edge.aten.convolution.default, ops.edge.aten.linear.default)


def keep_needed_clamps(method: str, program: ExportedProgram) -> ExportedProgram:
    for node in list(program.graph.nodes):
        if node.target not in _CLAMPS or node.args[0].target not in _WEIGHTED:
            continue
        quantize = next(iter(node.users), None)
        if quantize is None or quantize.target is not _QUANTIZE or _is_implied(node.args[1:], *quantize.args[1:5]):
            continue
        with program.graph.inserting_before(node):
            codes = program.graph.call_function(_QUANTIZE, (node.args[0], *quantize.args[1:]))
            node.update_arg(0, program.graph.call_function(_DEQUANTIZE, (codes, *quantize.args[1:])))
    return program


def _is_implied(bounds: Any, scale: float, zero_point: int, low: int, high: int) -> bool:
    return zero_point == low and (len(bounds) < 2 or round(bounds[1] / scale) + zero_point >= high)
