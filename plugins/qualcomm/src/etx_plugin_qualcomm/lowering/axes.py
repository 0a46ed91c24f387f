"""Translate the operators that work along axes: views, slices, lookups, reductions, softmax and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from etx.graph import arguments
from etx_plugin_qualcomm import _compat, operators
from etx_plugin_qualcomm._compat import edge
from etx_plugin_qualcomm.lowering.calls import Call
from etx_plugin_qualcomm.lowering.graph import CHANNELS_LAST, USUAL_AXES, Sizes, UnsupportedError, Value, merged
from etx_plugin_qualcomm.lowering.pointwise import fixed_encoding


def _around(shape: Sequence[int], order: Sizes, axis: int) -> tuple[list[int], int]:
    """Return the sizes in ``order``, joined on both sides of ``axis`` if they are too many, and that axis's place."""
    sizes, place = [shape[item] for item in order], order.index(axis % len(order))
    if len(sizes) <= USUAL_AXES:
        return sizes, place
    return [math.prod(sizes[:place]), sizes[place], math.prod(sizes[place + 1 :])], 1


def view(call: Call) -> Value:
    return call.graph.reshaped(call.read(call.first), call.shape)


def first_result(call: Call) -> Value:
    return call.values[call.first]


def permute(call: Call) -> Value:
    return call.read(call.first).permuted(call["dims"])


def expand(call: Call) -> Value:
    x = call.read(call.first)
    x = call.graph.reshaped(x, (1,) * (len(call.shape) - len(x.shape)) + x.shape)
    if x.shape == call.shape:
        return x
    sizes = [x.sizes, tuple(call.shape[axis] for axis in x.order)]
    before, after = merged(sizes) if len(x.sizes) > USUAL_AXES else sizes
    args = [call.graph.tensor(x, x.order, before), after]
    return call.emit(edge.expand_copy.default, args, x.order, sizes=after, encoding=x.encoding)


def slice_(call: Call) -> Value:
    """Translate a slice, or the selection of one index."""
    x, given = call.read(call.first), arguments(call.node)
    axis = given["dim"] % len(x.shape)
    every = range(x.shape[axis])
    taken = (
        every[every[given["index"]] :][:1] if "index" in given else every[given["start"] : given["end"] : given["step"]]
    )
    if len(taken) < len(every):
        sizes, place = _around(x.shape, x.order, axis)
        args = [call.graph.tensor(x, x.order, sizes), place, taken[0], taken[-1] + 1, taken.step]
        sizes[place] = len(taken)
        node = call.graph.add(edge.slice_copy.Tensor, args, sizes, x.encoding, x.dtype)
        x = Value(node, tuple(len(taken) if item == axis else x.shape[item] for item in x.order), x.order, x.encoding)
    return call.graph.reshaped(x, call.shape)


def cat(call: Call) -> Value:
    parts, axis = call.first, call["dim"]
    if any(part.meta["val"].dtype != call.result.dtype for part in parts):
        raise UnsupportedError("its parts have different types")
    read = [call.read(part) if call.is_variable(part) else call.stored(part) for part in parts]
    order = next(item.order for item in read if isinstance(item, Value))
    args = []
    for item in read:
        sizes, _ = _around(item.shape, order, axis)
        if isinstance(item, Value):
            part = call.graph.encoded(item, call.encoding)  # QNN does not always convert the parts itself.
            args.append(call.graph.saturated(call.graph.tensor(part, order, sizes), part.encoding))
        elif call.encoding:
            args.append(call.graph.constant(call.encoding.codes(item.permute(order).reshape(sizes)), call.encoding))
        else:
            args.append(call.constant(item.permute(order).reshape(sizes), item.dtype))
    sizes, place = _around(call.shape, order, axis)
    return call.emit(edge.cat.default, [args, place], order, sizes=sizes)


def pad(call: Call) -> Value:
    x, amounts = call.read(call.first), list[int](call.node.args[1])  # type: ignore[arg-type]
    value = float(arguments(call.node).get("value", 0))
    if min(amounts, default=0) < 0 or x.dtype != torch.float32 or (value and x.encoding) or not math.isfinite(value):
        raise UnsupportedError("the NPU pads only floats, with a finite value, which is 0 if they are quantized")
    amounts += [0] * (2 * len(x.shape) - len(amounts))
    ends = [amounts[place : place + 2] for place in range(len(amounts) - 2, -1, -2)]
    # QNN leaves old data in the padding of the last axis, so another axis must be last, if only a new one of size 1.
    plain = [axis for axis in x.order if axis and not any(ends[axis])][-1:]
    order = (*(axis for axis in x.order if axis not in plain), *plain)
    before, after = ([*(sizes[axis] for axis in order), *[1] * (not plain)] for sizes in (x.shape, call.shape))
    moved = [0, 0] * (not plain) + [end for axis in reversed(order) for end in ends[axis]]
    args = [call.graph.tensor(x, order, before), moved, value]
    return call.emit(call.node.target, args, order, sizes=after, encoding=x.encoding)


def _indices(call: Call, operand: Any) -> Any:
    if call.is_variable(operand):
        value = call.read(operand)
        return call.graph.tensor(value, sizes=[math.prod(value.shape)])
    return call.constant(call.stored(operand).flatten(), torch.int32)


def embedding(call: Call) -> Value:
    if call.is_variable(call.first):
        raise UnsupportedError("the NPU looks up only constant tables")
    table, encoding = call.table(call.first)
    indices = call.read(call["indices"])
    args = [table, call.graph.tensor(indices)]
    return call.emit(edge.embedding.default, args, encoding=encoding)


def index_select(call: Call) -> Value:
    indices = _indices(call, call["index"])
    if not call.is_variable(call.first):
        table, encoding = call.table(call.first)
        return call.emit(edge.index_select.default, [table, call["dim"], indices], encoding=encoding)
    x = call.read(call.first)
    (before, place), (after, _) = (_around(shape, x.order, call["dim"]) for shape in (x.shape, call.shape))
    args = [call.graph.tensor(x, x.order, before), place, indices]
    return call.emit(edge.index_select.default, args, x.order, sizes=after, encoding=x.encoding)


def reduction(call: Call) -> Value:
    name, x, given = operators.kind(call.node), call.read(call.first), arguments(call.node)
    if x.dtype != torch.float32 or call.result.dtype != torch.float32 or not x.shape:
        raise UnsupportedError("the NPU reduces only floats that have a dimension")
    axes = {axis % len(x.shape) for axis in given.get("dim") or range(len(x.shape))}
    kept = tuple(1 if axis in axes else x.shape[axis] for axis in x.order)
    before, after = merged([x.sizes, kept]) if len(kept) > USUAL_AXES else (x.sizes, kept)
    if places := [place for place, sizes in enumerate(zip(before, after, strict=True)) if sizes[0] != sizes[1]]:
        target = {"mean": edge.mean.dim, "sum": edge.sum.dim_IntList}.get(name) or getattr(edge, name).default
        encoding = x.encoding if name in operators.SELECTIONS else call.encoding
        node = call.graph.add(target, [call.graph.tensor(x, x.order, before), places, True], after, encoding)
        x = Value(node, kept, x.order, encoding)
    return call.graph.reshaped(x, call.shape)


def softmax(call: Call) -> Value:
    x = call.read(call.first)
    if not x.shape:
        raise UnsupportedError("its input has no dimension")
    axis = call["dim"] % len(x.shape)
    order = (*(item for item in x.order if item != axis), axis)
    sizes = [x.shape[item] for item in order]
    sizes = sizes if 1 < len(sizes) <= USUAL_AXES else [math.prod(sizes[:-1]), sizes[-1]]
    encoding = call.encoding and fixed_encoding("softmax", call.encoding.high)
    return call.emit(
        _compat.SOFTMAX, [call.graph.tensor(x, order, sizes), len(sizes) - 1], order, sizes=sizes, encoding=encoding
    )


def _image(call: Call) -> Value:
    if len((x := call.read(call.first)).shape) != len(CHANNELS_LAST) or x.dtype != torch.float32:
        raise UnsupportedError("the NPU takes only batches of float images")
    return x


def pool(call: Call) -> Value:
    x, given = _image(call), arguments(call.node)
    kernel, stride, padding = (
        [sizes[0], sizes[-1]]
        for sizes in (given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"])
    )
    if set(given.get("dilation", [1])) != {1} or given.get("divisor_override"):
        raise UnsupportedError("the NPU's pooling has no dilation and no other divisor")
    reach = [
        (size + 2 * edges - window) / step + 1
        for size, window, step, edges in zip(x.shape[2:], kernel, stride, padding, strict=True)
    ]
    overhangs = tuple(map(math.floor, reach)) != call.shape[2:]
    # PyTorch drops a last window that starts in the padding, and divides one that overhangs by fewer elements.
    if overhangs and (tuple(map(math.ceil, reach)) != call.shape[2:] or "dilation" not in given):
        raise UnsupportedError("the NPU treats the last window of this pooling in another way")
    args = [call.graph.tensor(x, CHANNELS_LAST), kernel, stride, padding]
    if "dilation" in given:
        return call.emit(call.node.target, [*args, [1, 1], overhangs], CHANNELS_LAST, encoding=x.encoding)
    return call.emit(
        call.node.target, [*args, overhangs, given["count_include_pad"] or not any(padding)], CHANNELS_LAST
    )


def resize(call: Call) -> Value:
    x, given = _image(call), arguments(call.node)
    ratios = [new / old for new, old in zip(call.shape[2:], x.shape[2:], strict=True)]
    is_nearest = "align_corners" not in given
    # QNN places the new pixels by the two sizes, and its nearest pixel is the one nearest to the centre.
    if list(given.get("scale_factors") or ratios) != ratios or (is_nearest and not all(map(float.is_integer, ratios))):
        raise UnsupportedError("the NPU would place the new pixels elsewhere")
    args = [call.graph.tensor(x, CHANNELS_LAST), None, given.get("align_corners")]
    return call.emit(call.node.target, args, CHANNELS_LAST, encoding=x.encoding if is_nearest else call.encoding)
