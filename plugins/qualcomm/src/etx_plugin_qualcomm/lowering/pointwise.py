"""Translate the operators that compute each element from the same element of their operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from etx.graph import arguments, is_float
from etx_plugin_qualcomm import operators
from etx_plugin_qualcomm._compat import edge
from etx_plugin_qualcomm.lowering.calls import LARGEST_FLOAT16, Call
from etx_plugin_qualcomm.lowering.encodings import Encoding
from etx_plugin_qualcomm.lowering.graph import USUAL_AXES, UnsupportedError, Value, merged

# The exponential of this is 0 in float16.
_LEAST_EXPONENT = -18.0
_LOGIC = {"and": edge.logical_and.default, "or": edge.bitwise_or.Tensor, "not": edge.logical_not.default}


def _broadcast(
    call: Call, target: Any, operands: Sequence[tuple[Any, torch.dtype]], settings: Sequence[Any] = (), **given: Any
) -> Value:
    """Add an operator whose operands have one rank, and the layout of the largest. Each comes with its type."""
    graph, rank = call.graph, len(call.shape)
    read = [call.read(item) if call.is_variable(item) else call.stored(item) for item, _ in operands]
    shapes = [(1,) * (rank - len(item.shape)) + tuple(item.shape) for item in read]
    read = [
        graph.reshaped(x, shape) if isinstance(x, Value) else x.reshape(shape)
        for x, shape in zip(read, shapes, strict=True)
    ]
    whole = (item.order for item in read if isinstance(item, Value) and item.shape == call.shape)
    order = next(whole, tuple(range(rank)))
    sizes = [tuple(shape[axis] for axis in order) for shape in (call.shape, *shapes)]
    sizes = merged(sizes) if rank > USUAL_AXES else sizes
    args = [
        graph.tensor(item, order, own)
        if isinstance(item, Value)
        else call.constant(item.permute(order).reshape(own), dtype)
        for item, own, (_, dtype) in zip(read, sizes[1:], operands, strict=True)
    ]
    if target in (edge.relu.default, edge.clamp.default) and (encoding := call.read(call.first).encoding):
        if encoding.ends[0] + encoding.scale > (settings[0] if settings else 0):  # The range makes the bound needless.
            args[0] = graph.saturated(args[0], encoding)
    return call.emit(target, [*args, *settings], order, sizes=sizes[0], **given)


def _floats(call: Call, *operands: Any) -> list[tuple[Any, torch.dtype]]:
    if call.result.dtype != torch.float32 or any(call.is_variable(item) and not is_float(item) for item in operands):
        raise UnsupportedError("arithmetic on integers stays on the CPU, where it is exact")
    return [(item, torch.float32) for item in operands]


def function(call: Call) -> Value:
    name, given = operators.kind(call.node), arguments(call.node)
    if (given.get("scale", 1), given.get("input_scale", 1)) != (1, 1):
        raise UnsupportedError("the NPU's ELU has no scales")
    settings = [given["alpha"]] if name == "elu" else []
    encoding = call.encoding and (fixed_encoding(name, call.encoding.high) or call.encoding)
    if name == "exp" and not encoding:  # QNN's result is huge where it should vanish.
        x = call.read(call.first)
        sizes = x.node.meta["val"].shape
        raised = call.graph.add(edge.clamp.default, [x.node, _LEAST_EXPONENT, LARGEST_FLOAT16], sizes, None)
        return replace(x, node=call.graph.add(edge.exp.default, [raised], sizes, None))
    if name == "log" and (of_input := call.read(call.first).encoding):
        # QNN fits a curve over the input's whole range, and gets it wrong if the result's range cuts that off.
        encoding = Encoding.covering(math.log(of_input.scale), math.log(max(of_input.ends[1], 1)), of_input.high)
    return _broadcast(call, getattr(edge, name).default, _floats(call, call.first), settings, encoding=encoding)


def fixed_encoding(name: str, high: int) -> Encoding | None:
    """Return the encoding with codes up to ``high`` that the NPU prescribes for an operator's result, if any."""
    fixed = operators.fixed_range(name, high)
    return Encoding(*fixed, 0, high) if fixed else None


def arithmetic(call: Call) -> Value:
    name, given = operators.kind(call.node), arguments(call.node)
    if given.get("alpha", 1) != 1 or given.get("rounding_mode"):
        raise UnsupportedError("the NPU's arithmetic has no alpha and no rounding")
    target = getattr(edge, name).default if name in ("maximum", "minimum") else getattr(edge, name).Tensor
    return _broadcast(call, target, _floats(call, *call.node.args[:2]))


def clamp(call: Call) -> Value:
    ends = list(arguments(call.node).values())[1:]
    if not all(end is None or isinstance(end, int | float) for end in ends):
        raise UnsupportedError("the NPU's clamp takes only numbers")
    widest = call.encoding.ends if call.encoding else (-LARGEST_FLOAT16, LARGEST_FLOAT16)
    low, high = (
        limit if end is None or abs(end) == torch.inf else end for end, limit in zip(ends, widest, strict=True)
    )
    if any(operators.kind(user) == "mul" and all(map(call.is_variable, user.args)) for user in call.node.users):
        # QNN takes such a product for a hard swish, and then crashes or computes something else.
        x = call.read(call.first)
        node = call.graph.tensor(x, x.order, sizes := x.sizes if len(x.sizes) <= USUAL_AXES else [math.prod(x.sizes)])
        node = call.graph.add(edge.maximum.default, [node, call.constant(torch.tensor(float(low)))], sizes, x.encoding)
        return call.emit(edge.minimum.default, [node, call.constant(torch.tensor(float(high)))], x.order, sizes=sizes)
    return _broadcast(call, edge.clamp.default, _floats(call, call.first), [low, max(low, high)])


def prelu(call: Call) -> Value:
    """Translate a PReLU or a leaky ReLU. The NPU takes the slopes along the last axis."""
    x, slope = call.read(call.first), list(arguments(call.node).values())[1]
    slopes = call.stored(slope).flatten()
    order = x.order if len(slopes) == 1 else (*(axis for axis in x.order if axis != 1), 1)
    return call.emit(edge.prelu.default, [call.graph.tensor(x, order), call.constant(slopes)], order)


def comparison(call: Call) -> Value:
    name, operands = operators.kind(call.node), call.node.args[:2]
    types = {item.meta["val"].dtype for item in operands if call.is_variable(item)}  # type: ignore[union-attr]
    if not types <= {torch.int32, torch.int64}:
        raise UnsupportedError("the NPU's rounding could change a comparison of floats")
    return _broadcast(call, getattr(edge, name).Tensor, [(item, torch.int32) for item in operands])


def logic(call: Call) -> Value:
    if any(item.meta["val"].dtype != torch.bool for item in call.node.all_input_nodes):
        raise UnsupportedError("the NPU's logic takes only booleans")
    return _broadcast(call, _LOGIC[operators.kind(call.node)], [(item, torch.bool) for item in call.node.args])


def where(call: Call) -> Value:
    return _broadcast(call, edge.where.self, [(call.first, torch.bool), *_floats(call, *call.node.args[1:])])


def cast(call: Call) -> Value:
    x, dtype = call.read(call.first), call.result.dtype
    if dtype == x.dtype or (x.dtype, dtype) == (torch.int32, torch.int64):
        return x
    if (x.dtype, dtype) == (torch.bool, torch.float32):
        return _broadcast(call, edge.where.self, [(call.first, torch.bool), (1.0, dtype), (0.0, dtype)])
    if (x.dtype, dtype) == (torch.int32, torch.bool):
        return _broadcast(call, edge.ne.Tensor, [(call.first, torch.int32), (0, torch.int32)])
    if (x.dtype, dtype) == (torch.int32, torch.float32):
        return call.graph.cast(x, dtype, call.encoding)
    raise UnsupportedError(f"the NPU does not cast {x.dtype} to {dtype}")
