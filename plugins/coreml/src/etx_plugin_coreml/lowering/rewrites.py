"""Translate the operators that coremltools' PyTorch frontend lacks, gets wrong, or would overflow in float16.

Each function takes the node, and its arguments by name with a ``Var`` for each node. It returns None to leave the node
to the frontend.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from etx.graph import arguments, same_shape, same_size, shape
from etx_plugin_coreml import _compat
from etx_plugin_coreml._compat import Var, mb, types
from etx_plugin_coreml.lowering import nodes
from etx_plugin_coreml.options import IOS_18

Given = dict[str, Any]
_REWRITES: dict[str, Callable[[Node, Given], Any]] = {}
_SMALLEST_FLOAT16 = float(np.finfo(np.float16).smallest_normal)


def translate(node: Node, values: Mapping[Node, Any]) -> Any:
    rewrite = _REWRITES.get(nodes.kind(node))
    return rewrite(node, torch.fx.map_arg(arguments(node), values.__getitem__)) if rewrite else None  # type: ignore[arg-type]


def has(node: Node) -> bool:
    return nodes.kind(node) in _REWRITES


def _rewrites(*kinds: str) -> Callable[[Callable[[Node, Given], Any]], Callable[[Node, Given], Any]]:
    def register(function: Callable[[Node, Given], Any]) -> Callable[[Node, Given], Any]:
        _REWRITES.update(dict.fromkeys(kinds, function))
        return function

    return register


def converted(x: Var, dtype: str) -> Var:
    return x if types.builtin_to_string(x.dtype) == dtype else mb.cast(x=x, dtype=dtype)


def _size(x: Var, axis: int) -> Var:
    return mb.squeeze(x=mb.slice_by_size(x=mb.shape(x=x), begin=[axis % x.rank], size=[1]))


def _vector(sizes: Sequence[Any]) -> Any:
    return mb.concat(values=list(sizes), axis=0) if any(isinstance(size, Var) for size in sizes) else list(sizes)


def reshaped(x: Var, sizes: Sequence[Any], computed: Sequence[Any] = ()) -> Var:
    """Return ``x`` in a node's shape. Dynamic sizes come from ``computed``, or else from the same axes of ``x``.

    A single dynamic size is written as -1. The shape is then a constant, which the Neural Engine needs.
    """
    if not sizes:
        return mb.squeeze(x=x) if x.rank else x
    dynamic = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
    if len(sizes) > nodes.MOST_AXES:
        sizes = [-1]
    elif len(dynamic) == 1:
        sizes = [-1 if axis in dynamic else size for axis, size in enumerate(sizes)]
    else:
        sizes = [(computed[i] if computed else _size(x, i)) if i in dynamic else n for i, n in enumerate(sizes)]
    return mb.reshape(x=x if x.rank else mb.expand_dims(x=x, axes=[0]), shape=_vector(sizes))


def _first(given: Given) -> Var:
    return next(iter(given.values()))


@_rewrites(*nodes.CASTS, "clone", "_clone_dim_order", "alias_copy", "detach_copy", "lift_fresh_copy")
def _copy(node: Node, given: Given) -> Var:
    """MIL has no memory layouts, and each result gets its node's type afterwards."""
    x = _first(given)
    is_test = node.meta["val"].dtype == torch.bool and x.dtype != types.bool
    return mb.not_equal(x=x, y=0.0 if types.is_float(x.dtype) else 0) if is_test else x


@_rewrites("sym_size")
def _sym_size(node: Node, given: Given) -> Var:
    return _size(given["self"], given["dim"])


@_rewrites("view_copy")
def _view(node: Node, given: Given) -> Var:
    return reshaped(given["self"], shape(node), given["size"])


@_rewrites("squeeze_copy", "unsqueeze_copy")
def _squeeze(node: Node, given: Given) -> Var | None:
    is_flat = max(len(shape(node)), len(shape(node.all_input_nodes[0]))) > nodes.MOST_AXES
    return reshaped(given["self"], shape(node)) if is_flat or all(isinstance(n, int) for n in shape(node)) else None


@_rewrites("permute_copy")
def _permute(node: Node, given: Given) -> Var | None:
    """Permute more than five axes by moving one run of neighbouring axes at a time, which takes four."""
    sizes, x = shape(node.all_input_nodes[0]), given["self"]
    if len(sizes) <= nodes.MOST_AXES:
        return None
    order = [axis for axis in range(len(sizes)) if sizes[axis] != 1]
    wanted = [axis % len(sizes) for axis in given["dims"] if sizes[axis] != 1]
    for start in range(len(order)):
        if (found := order.index(wanted[start])) != start:
            pairs = zip(order[found:], wanted[start:], strict=False)
            end = found + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            runs = order[:start], order[start:found], order[found:end], order[end:]
            x = mb.reshape(x=x, shape=[math.prod(sizes[axis] for axis in run) for run in runs])
            x, order = mb.transpose(x=x, perm=[0, 2, 1, 3]), [*runs[0], *runs[2], *runs[1], *runs[3]]
    return x


def _broadcast(x: Var, old: Sequence[Any], new: Sequence[Any], computed: Sequence[Any]) -> Var:
    """Repeat ``x`` from the shape ``old`` to ``new``, whose dynamic sizes are in ``computed``."""
    if added := len(new) - len(old):
        x, old = mb.expand_dims(x=x, axes=list(range(added))), (*[1] * added, *old)
    sizes = zip(old, new, computed, strict=True)
    repeats = [1 if same_size(a, b) else b if isinstance(b, int) else size for a, b, size in sizes]
    return mb.tile(x=x, reps=_vector(repeats)) if any(n != 1 for n in repeats) else x


@_rewrites("expand_copy")
def _expand(node: Node, given: Given) -> Var:
    return _broadcast(given["self"], shape(node.all_input_nodes[0]), shape(node), given["size"])


@_rewrites("where")
def _where(node: Node, given: Given) -> Var | None:
    """MIL takes the result's shape from the two choices alone, and the frontend mends that only for fixed sizes."""
    if all(isinstance(size, int) for size in shape(node)) or node.meta["val"].dtype == torch.bool:
        return None
    first, second = (_operand(given[name], node) for name in ("self", "other"))
    if not any(same_shape(shape(choice), shape(node)) for choice in node.args[1:]):  # type: ignore[arg-type]
        first = mb.add(x=first, y=mb.mul(x=_operand(given["condition"], node), y=_operand(0, node)))
    return mb.select(cond=given["condition"], a=first, b=second)


def _operand(value: Any, node: Node) -> Any:
    """Return a variable or a number in the type of the node's result."""
    is_float = node.meta["val"].is_floating_point()
    if isinstance(value, Var):
        return converted(value, "fp32" if is_float else "int32")
    return np.float32(value) if is_float else np.int32(value)


@_rewrites("add", "sub")
def _add(node: Node, given: Given) -> Var | None:
    """The frontend ignores ``alpha``."""
    if given.get("alpha", 1) == 1:
        return None
    other = mb.mul(x=_operand(given["other"], node), y=_operand(given["alpha"], node))
    return getattr(mb, nodes.kind(node))(x=_operand(given["self"], node), y=other)


@_rewrites("bitwise_or", "bitwise_xor")
def _logical(node: Node, given: Given) -> Var | None:
    is_logical = node.meta["val"].dtype == torch.bool
    name = nodes.kind(node).replace("bitwise", "logical")
    return getattr(mb, name)(x=given["self"], y=given["other"]) if is_logical else None


@_rewrites("reciprocal", "rsqrt", "log")
def _without_epsilon(node: Node, given: Given) -> Var:
    """MIL adds an epsilon to the input of these unless it is told not to. For ``inverse``, that is 0.0001."""
    name = nodes.kind(node).replace("reciprocal", "inverse")
    return getattr(mb, name)(x=_operand(given["self"], node), epsilon=0.0)


@_rewrites("gelu")
def _gelu(node: Node, given: Given) -> Var:
    """The frontend ignores ``approximate``."""
    return mb.gelu(x=given["self"], mode="TANH_APPROXIMATION" if given["approximate"] == "tanh" else "EXACT")


@_rewrites("elu")
def _elu(node: Node, given: Given) -> Var | None:
    """The frontend ignores the two scales, which SELU and CELU have."""
    x, inner = given["self"], float(given["input_scale"])
    if inner == given["scale"] == 1 or inner <= 0:
        return None
    return mb.mul(x=mb.elu(x=mb.mul(x=x, y=inner), alpha=given["alpha"] * inner), y=given["scale"] / inner)


@_rewrites("trunc")
def _trunc(node: Node, given: Given) -> Var:
    x = _operand(given["self"], node)
    return mb.mul(x=mb.sign(x=x), y=mb.floor(x=mb.abs(x=x)))


@_rewrites("_log_softmax")
def _log_softmax(node: Node, given: Given) -> Var:
    """The frontend takes the logarithm of the softmax, which vanishes in float16 for a class 17 under the best."""
    along = {"axes": [given["dim"]], "keep_dims": True}
    x = mb.sub(x=given["self"], y=mb.reduce_max(x=given["self"], **along))
    return mb.sub(x=x, y=mb.log(x=mb.reduce_sum(x=mb.exp(x=x), **along), epsilon=0.0))


@_rewrites("prod")
def _product(node: Node, given: Given) -> Var:
    axes = [given["dim"]] if "dim" in given else None
    return mb.reduce_prod(x=_operand(given["self"], node), axes=axes, keep_dims=given.get("keepdim", False))


@_rewrites("addmm")
def _addmm(node: Node, given: Given) -> Var | None:
    """The frontend fails on a factor that is an int."""
    if given["alpha"] == given["beta"] == 1:
        return None
    product = mb.mul(x=mb.matmul(x=given["mat1"], y=given["mat2"]), y=_operand(given["alpha"], node))
    return mb.add(x=product, y=mb.mul(x=given["self"], y=_operand(given["beta"], node))) if given["beta"] else product


@_rewrites("rms_norm")
def _rms_norm(node: Node, given: Given) -> Var:
    """Divide each row and the root of the epsilon by the larger of the two, so that no square exceeds 1."""
    x, axes = given["input"], list(range(-len(given["normalized_shape"]), 0))
    root = math.sqrt(torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"])
    largest = mb.maximum(x=mb.reduce_max(x=mb.abs(x=x), axes=axes, keep_dims=True), y=max(root, _SMALLEST_FLOAT16))
    x, root = mb.real_div(x=x, y=largest), mb.real_div(x=root, y=largest)
    power = mb.add(x=mb.reduce_mean(x=mb.mul(x=x, y=x), axes=axes, keep_dims=True), y=mb.mul(x=root, y=root))
    x = mb.mul(x=x, y=mb.rsqrt(x=power, epsilon=0.0))
    return x if given["weight"] is None else mb.mul(x=x, y=given["weight"])


@_rewrites("native_group_norm", "instance_norm")
def _group_norm(node: Node, given: Given) -> Any:
    """The frontend writes the squares out, where they overflow in float16."""
    if not given.get("use_input_stats", True):
        return None
    x, sizes = given["input"], shape(node.all_input_nodes[0])
    groups = given.get("group", sizes[1])
    computed = [size if isinstance(size, int) else _size(x, axis) for axis, size in enumerate(sizes)]
    rest = math.prod(sizes[1:]) // groups
    rows = reshaped(x, [sizes[0], groups, rest], [computed[0], groups, -1])
    x = reshaped(mb.layer_norm(x=rows, axes=[-1], epsilon=float(given["eps"])), sizes, computed)
    for name, combine in (("weight", mb.mul), ("bias", mb.add)):
        if given[name] is not None:
            x = combine(x=x, y=mb.reshape(x=given[name], shape=[-1] + [1] * (len(sizes) - 2)))
    return x if nodes.kind(node) == "instance_norm" else [x]


@_rewrites("upsample_nearest2d")
def _nearest(node: Node, given: Given) -> Var | None:
    """MIL does not define which pixel is nearest if a factor is not whole, so PyTorch's choice is looked up."""
    x, old, new = given["input"], shape(node.all_input_nodes[0])[2:], shape(node)[2:]
    factors = given["scale_factors"] or [None, None]
    if all(same_size(b % a, 0) and (factor or 0) % 1 == 0 for a, b, factor in zip(old, new, factors, strict=True)):
        return None
    if not all(isinstance(size, int) for size in (*old, *new)):
        raise NotImplementedError("The pixels depend on a dynamic size")
    for axis, (a, b, factor) in enumerate(zip(old, new, factors, strict=True), 2):
        places = torch.arange(float(a)).view(1, 1, a, 1)
        chosen = node.target(places, None, [factor, 1.0]) if factor else node.target(places, [b, 1], None)  # type: ignore[operator]
        x = mb.gather(x=x, indices=chosen.flatten().int().numpy(), axis=axis)
    return x


@_rewrites("grid_sampler_2d")
def _grid_sample(node: Node, given: Given) -> Var:
    reflection = "reflection" if given["align_corners"] else "symmetric"
    return mb.resample(
        x=given["input"],
        coordinates=given["grid"],
        sampling_mode=("bilinear", "nearest")[given["interpolation_mode"]],
        padding_mode=("constant", "border", reflection)[given["padding_mode"]],
        padding_value=0.0,
        coordinates_mode="normalized_minus_one_to_one",
        align_corners=given["align_corners"],
    )


@_rewrites("constant_pad_nd")
def _pad(node: Node, given: Given) -> Var | None:
    """MIL's padding cannot be negative."""
    x, amounts = given["self"], list(given["pad"])
    if any(isinstance(amount, Var) for amount in amounts) or min(amounts, default=0) >= 0:
        return None
    pairs = np.array(amounts + [0] * (2 * x.rank - len(amounts))).reshape(-1, 2)[::-1]
    cuts = pairs.clip(max=0)
    x = mb.slice_by_index(x=x, begin=-cuts[:, 0], end=cuts[:, 1], end_mask=cuts[:, 1] == 0)
    return mb.pad(x=x, pad=pairs.clip(min=0).flatten(), constant_val=float(given["value"])) if pairs.max() > 0 else x


@_rewrites("index_put")
def _index_put(node: Node, given: Given) -> Var | None:
    """The frontend can write only one row of an inner axis, as a key-value cache needs for only a single token."""
    axes = [axis for axis, index in enumerate(given["indices"]) if index is not None]
    x, index, values = given["self"], given["indices"][axes[0]], given["values"]
    if len(axes) > 1 or index.rank != 1 or index.shape == (1,) or index.dtype != types.int32:
        return None
    (axis,), nodes_given = axes, arguments(node)
    sizes = [*shape(node)[:axis], *shape(nodes_given["indices"][axis]), *shape(node)[axis + 1 :]]
    computed = [_size(index, 0) if other == axis else _size(x, other) for other in range(x.rank)]
    values = _broadcast(values, shape(nodes_given["values"]), sizes, computed)
    index = mb.select(cond=mb.less(x=index, y=0), a=mb.add(x=index, y=_size(x, axis)), b=index)
    return mb.scatter(data=x, indices=index, updates=values, axis=axis, mode="add" if given["accumulate"] else "update")


def _integers(given: Given) -> Any:
    return {torch.int8: np.int8, torch.uint8: np.uint8}[given["dtype"]]


@_rewrites("quantize_per_tensor")
def _quantize(node: Node, given: Given) -> Var:
    dtype = _integers(given)
    low, high = ((given[end] - given["zero_point"]) * given["scale"] for end in ("quant_min", "quant_max"))
    is_whole = (given["quant_min"], given["quant_max"]) == (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = given["input"] if is_whole else mb.clip(x=given["input"], alpha=low, beta=high)
    return mb.quantize(
        input=x, zero_point=dtype(given["zero_point"]), scale=given["scale"], output_dtype=dtype.__name__
    )


@_rewrites("dequantize_per_tensor")
def _dequantize(node: Node, given: Given) -> Var:
    dtype = _integers(given)
    x = converted(given["input"], dtype.__name__)
    return mb.dequantize(input=x, zero_point=dtype(given["zero_point"]), scale=given["scale"])


def stored_weight(node: Node, constants: Mapping[Node, torch.Tensor], target: int) -> Var:
    """Return a quantized weight as a constant that Core ML stores as integers, or as floats if it has no such form."""
    given: Any = torch.fx.map_arg(arguments(node), constants.__getitem__)
    codes, axis = given["input"], given.get("axis", 0)
    scale, zero = (given.get(name, given.get(f"{name}s")) for name in ("scale", "zero_point"))
    scale, zero = torch.as_tensor(scale), torch.as_tensor(0 if zero is None else zero)
    scales, zeros = scale.float().numpy(), zero.to(codes.dtype).expand(scale.shape).contiguous().numpy()
    is_grouped = "block_size" in given
    is_int4 = given["quant_min"] is not None and given["quant_min"] >= -8 and given["quant_max"] <= 7
    if codes.dtype not in (torch.int8, torch.uint8):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), constants.__getitem__)
        return mb.const(val=node.target(*args, **kwargs).float().numpy())  # type: ignore[operator]
    if not is_grouped and target < IOS_18:
        return mb.constexpr_affine_dequantize(
            quantized_data=codes.numpy(), zero_point=zeros[()], scale=scales[()], axis=axis
        )
    if is_grouped:
        blocks = [size // block for size, block in zip(codes.shape, given["block_size"], strict=True)]
    else:
        blocks = [scales.size if index == axis else 1 for index in range(codes.dim())]
    dtype = _compat.INT4 if is_int4 and codes.dtype == torch.int8 else codes.numpy().dtype
    offset = zeros.reshape(blocks).astype(dtype) if zeros.any() else None
    return mb.constexpr_blockwise_shift_scale(
        data=codes.numpy().astype(dtype), scale=scales.reshape(blocks), offset=offset
    )
