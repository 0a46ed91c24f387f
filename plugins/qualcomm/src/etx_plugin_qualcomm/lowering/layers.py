"""Translate the operators that have weights or multiply matrices: linears, convolutions, products and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from etx.graph import arguments, op_name, shape
from etx_plugin_qualcomm import _compat, sdk
from etx_plugin_qualcomm._compat import edge, quantized
from etx_plugin_qualcomm.lowering.calls import Call
from etx_plugin_qualcomm.lowering.encodings import Encoding
from etx_plugin_qualcomm.lowering.graph import CHANNELS_LAST, USUAL_AXES, UnsupportedError, Value

# An int32 bias is in units of the input's scale times the weight's. It must leave room for the layer's sum.
_LARGEST_BIAS = 2**30
# The scale of a block is a multiple, from 1 to this, of a scale that its row shares.
BLOCK_STEPS = 16


def linear(call: Call) -> Value:
    """Translate a linear as a 1x1 convolution, which is how the NPU's matrix unit computes it."""
    x = call.read(call.first)
    weights = _weights(call, x, call["weight"], call["bias"], 0)
    order = (*(axis for axis in x.order if axis != len(x.order) - 1), len(x.order) - 1)
    rows = [x.shape[axis] for axis in order[:-1]]
    rows = [1, math.prod(rows[:-1]), math.prod(rows[-1:])]
    args = [call.graph.tensor(x, order, (*rows, x.shape[-1])), *weights, [1, 1], [0, 0], [1, 1], False, [0, 0], 1]
    return call.emit(edge.convolution.default, args, order, sizes=(*rows, call.shape[-1]))


def convolution(call: Call) -> Value:
    x, is_transposed = call.read(call.first), call["transposed"]
    if len(x.shape) != len(CHANNELS_LAST):
        raise UnsupportedError("the NPU takes only two-dimensional convolutions of a batch")
    if is_transposed and (call["groups"] != 1 or set(call["dilation"]) != {1}):
        raise UnsupportedError("the NPU's transposed convolution has no groups and no dilation")
    border = int(_needs_a_border(call, x))
    weights = _weights(call, x, call["weight"], call["bias"], int(is_transposed), border)
    stride, padding, dilation, more = ([call[name][0], call[name][-1]] for name in _SETTINGS)
    padding = [size + border * step for size, step in zip(padding, dilation, strict=True)]
    args = [
        call.graph.tensor(x, CHANNELS_LAST),
        *weights,
        stride,
        padding,
        dilation,
        is_transposed,
        more,
        call["groups"],
    ]
    return call.emit(edge.convolution.default, args, CHANNELS_LAST)


_SETTINGS = ("stride", "padding", "dilation", "output_padding")


def _needs_a_border(call: Call, x: Value) -> bool:
    """Before 2.51, QNN cannot transpose the result of a 1x1 depthwise convolution in 16 bits, but can that of a 3x3."""
    is_scaling = call["groups"] > 1 and shape(call["weight"])[1:] == (1, 1, 1)
    return is_scaling and bool(x.encoding and x.encoding.high > 255) and sdk.find().release < "2.51"


def _weights(
    call: Call, x: Value, weight: Node, bias: Node | None, axis: int, border: int = 0
) -> tuple[Node, Node | None]:
    """Return the constants of a layer whose output channels lie along the weight's ``axis``.

    A quantized kernel gets ``border`` zeros on each side.
    """
    offsets = None if bias is None else call.stored(bias).flatten()
    if call.is_variable(weight) or weight.meta["val"].dim() < 2:
        raise UnsupportedError("the NPU needs a constant matrix or kernel as the weight")
    if x.encoding is None:
        stored = call.graph.once((_source(weight), axis), lambda: call.constant(_kernel(call.stored(weight))))
        return stored, None if offsets is None else call.constant(offsets)
    codes, scales, low, high = _integers(call, weight, axis)
    units = scales.amax(1) / (BLOCK_STEPS if scales.shape[1] > 1 else 1)
    # The NPU adds the bias and the result's zero point to the sum. A channel of tiny weights gets a coarser scale, so
    # that they fit.
    added = (0 if offsets is None else offsets.abs()) + max(map(abs, (call.encoding or x.encoding).ends))
    growth = (added / (x.encoding.scale * units * _LARGEST_BIAS)).clamp_min(1)
    if has_grown := bool((growth > 1).any()):
        divisor = growth.reshape(-1, *[1] * (codes.dim() - axis - 1))
        codes, scales, units = (codes / divisor).round().to(torch.int8), scales * growth[:, None], units * growth
    encoding = _by_channel(scales, low, high, torch.int8, axis)
    kernel = functional.pad(codes, [border] * 4) if border else _kernel(codes)
    stored = call.graph.once(
        (_source(weight), call.node if has_grown or border else None), lambda: call.graph.constant(kernel, encoding)
    )
    if offsets is None:
        return stored, None
    steps = (units * x.encoding.scale).float()
    limits = torch.iinfo(torch.int32)
    encoding = _by_channel(steps[:, None], limits.min, limits.max, torch.int32, 0)
    return stored, call.graph.constant((offsets.double() / steps).round().int(), encoding)


def _kernel(weight: torch.Tensor) -> torch.Tensor:
    return weight[..., None, None] if weight.dim() == 2 else weight


def _source(weight: Node) -> Any:
    """Return what identifies a weight, so that a layer that is called twice is stored once."""
    return (*weight.all_input_nodes,) or weight


def _integers(call: Call, weight: Node, axis: int) -> tuple[torch.Tensor, torch.Tensor, int, int]:
    """Return a weight's codes, a row of scales for each output channel, and the lowest and the highest code."""
    if weight in call.constants:
        raise UnsupportedError("its weight is not quantized")
    given: Any = torch.fx.map_arg(arguments(weight), call.constants.__getitem__)
    codes, zeros = given["input"], given.get("zero_points", given.get("zero_point"))
    is_by_channel = given.get("axis", axis) == axis and given.get("block_size", [1])[0] == 1
    if codes.dtype != torch.int8 or not is_by_channel or (zeros is not None and torch.as_tensor(zeros).any()):
        raise UnsupportedError("the NPU's weights are symmetric, have at most 8 bits, and are scaled by output channel")
    scales = torch.as_tensor(given.get("scales", given.get("scale"))).float()
    scales = scales.expand(codes.shape[axis]) if "per_tensor" in op_name(weight) else scales
    return codes, scales.reshape(codes.shape[axis], -1), given["quant_min"], given["quant_max"]


def _by_channel(scales: torch.Tensor, low: int, high: int, dtype: torch.dtype, axis: int) -> dict[str, Any]:
    common = {"quant_min": low, "quant_max": high, "dtype": dtype, "axis": axis}
    if scales.shape[1] > 1:
        return common | {"encoding": _compat.in_blocks(), "scale": scales}
    zeros = torch.zeros(len(scales), dtype=torch.int32)
    return common | {"encoding": quantized.quantize_per_channel.default, "scales": scales[:, 0], "zero_points": zeros}


def product(call: Call) -> Value:
    """Translate a product of matrices with four axes, as the softmax and the transposes of attention have them."""

    def sizes(given: Sequence[int]) -> tuple[int, ...]:
        return 1, math.prod(given[:-2]), *given[-2:]

    operands = []
    for place, operand in enumerate(call.node.args):
        if call.is_variable(operand):
            operands.append(call.graph.tensor(x := call.read(operand), sizes=sizes(x.shape)))
        else:
            values = call.stored(operand)
            operands.append(call.constant(values.reshape(sizes(values.shape)), high=255 if place else None))
    return call.emit(edge.matmul.default, operands, sizes=sizes(call.shape))


def layer_norm(call: Call) -> Value:
    """Translate a layer norm or an RMS norm."""
    x, given = call.read(call.first), arguments(call.node)
    count, width = len(given["normalized_shape"]), math.prod(given["normalized_shape"])
    last = range(len(x.order) - count, len(x.order))
    order = (*(axis for axis in x.order if axis not in last), *last)
    sizes = [*(x.shape[axis] for axis in order[:-count]), width]
    sizes = sizes if 1 < len(sizes) <= USUAL_AXES else [math.prod(sizes[:-1]), width]
    epsilon = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    weight, bias = _affine(call, x, width)
    args = [call.graph.tensor(x, order, sizes), [width], weight]
    if "bias" in given:
        return call.emit(edge.native_layer_norm.default, [*args, bias, epsilon], order, sizes=sizes)
    return call.emit(edge.rms_norm.default, [*args, epsilon], order, sizes=sizes)


def group_norm(call: Call) -> Value:
    x = call.read(call.first)
    order, channels = (0, *range(2, len(x.shape)), 1), x.shape[1]
    sizes = [x.shape[0], math.prod(x.shape[2:-1]), x.shape[-1] if len(x.shape) > 2 else 1, channels]
    args = [call.graph.tensor(x, order, sizes), *_affine(call, x, channels), *call.node.args[3:]]
    return call.emit(edge.native_group_norm.default, args, order, sizes=sizes)


def _affine(call: Call, x: Value, width: int) -> tuple[Node, Node]:
    """Return the weight and the bias of a norm, which the NPU needs even if the model has none."""
    given = arguments(call.node)
    weight = torch.ones(width) if given["weight"] is None else call.stored(given["weight"]).flatten()
    bias = torch.zeros(width) if given.get("bias") is None else call.stored(given["bias"]).flatten()
    if x.encoding is None:
        return call.constant(weight), call.constant(bias)
    limits = torch.iinfo(torch.int32)
    of_bias = Encoding(max(float(bias.abs().max()), 1e-6) / _LARGEST_BIAS, 0, limits.min, limits.max)
    if call.graph.soc.multiplies_16_bits and x.encoding.high > 255:
        of_weight = Encoding(max(float(weight.abs().max()), 1e-12) / 32767, 0, -32767, 32767)
        return call.graph.constant(of_weight.codes(weight), of_weight), call.graph.constant(
            of_bias.codes(bias), of_bias
        )
    return call.constant(weight, high=255), call.graph.constant(of_bias.codes(bias), of_bias)
