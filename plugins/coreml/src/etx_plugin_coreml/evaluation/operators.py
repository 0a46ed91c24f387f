"""These functions compute MIL's operators, as coremltools' reference of them defines each.

A function has the operator's name, and takes its inputs by their names, as arrays. An operator is here if coremltools
has no value inference for it, or one that is wrong or slow. ``INFERRED`` names the others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import etx

Array = np.ndarray
INFERRED = {
    *("add", "sub", "mul", "real_div", "floor_div", "mod", "pow", "maximum", "minimum", "equal", "not_equal"),
    *("greater", "greater_equal", "less", "less_equal", "logical_and", "logical_or", "logical_xor", "logical_not"),
    *("abs", "sign", "ceil", "floor", "round", "clip", "threshold", "square", "sqrt", "rsqrt", "inverse", "exp"),
    *("exp2", "log", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "atanh"),
    *("relu", "relu6", "sigmoid", "sigmoid_hard", "softplus", "softsign", "linear_activation", "prelu"),
    *("reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_prod", "reduce_l2_norm"),
    *("reduce_argmax", "reduce_argmin", "cumsum", "argsort", "topk", "band_part", "non_zero"),
    *("identity", "shape", "fill", "fill_like", "transpose", "expand_dims", "stack", "tile", "reverse", "pad"),
    *("slice_by_index", "slice_by_size", "slice_update", "gather_along_axis"),
}
OWN: dict[str, Callable[..., Any]] = {}
_REDUCTIONS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_REDUCTIONS |= {"max": np.maximum, "min": np.minimum}


def tensor(array: Array) -> torch.Tensor:
    """Return the array as a tensor, which shares its memory if torch allows that."""
    is_shareable = array.flags.writeable and all(stride >= 0 for stride in array.strides)
    return torch.from_numpy(array if is_shareable else array.copy())


def _in_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    OWN[function.__name__.lstrip("_")] = function
    return function


def _in_torch(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function that takes the inputs ``names`` as tensors, and the others as Python's numbers and lists."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def convert(name: str, value: Any) -> Any:
            return tensor(value) if name in names else value if isinstance(value, str) else value.tolist()

        OWN[function.__name__.lstrip("_")] = lambda **given: function(**{k: convert(k, x) for k, x in given.items()})
        return function

    return register


# Elementwise operators.


@_in_numpy
def _cast(x: Array, dtype: str) -> Array:
    return x  # Each result is converted to its declared type.


@_in_numpy
def _select(cond: Array, a: Array, b: Array) -> Array:
    return np.where(cond, a, b)


@_in_torch("x")
def _erf(x: torch.Tensor) -> torch.Tensor:
    return x.erf()


@_in_torch("x")
def _silu(x: torch.Tensor) -> torch.Tensor:
    return functional.silu(x)


@_in_torch("x")
def _gelu(x: torch.Tensor, mode: str) -> torch.Tensor:
    if mode == "SIGMOID_APPROXIMATION":
        return x * (1.702 * x).sigmoid()
    return functional.gelu(x, approximate={"EXACT": "none", "TANH_APPROXIMATION": "tanh"}[mode])


@_in_torch("x")
def _elu(x: torch.Tensor, alpha: float) -> torch.Tensor:
    return functional.elu(x, alpha)


@_in_torch("x")
def _leaky_relu(x: torch.Tensor, alpha: float) -> torch.Tensor:
    return functional.leaky_relu(x, alpha)


@_in_numpy
def _thresholded_relu(x: Array, alpha: Array) -> Array:
    return np.where(x < alpha, np.float32(0), x)


@_in_numpy
def _softplus_parametric(x: Array, alpha: Array, beta: Array) -> Array:
    return _by_channel(alpha, x) * np.logaddexp(np.float32(0), _by_channel(beta, x) * x)


@_in_numpy
def _quantize(input: Array, scale: Array, output_dtype: str, zero_point: Any = 0, axis: Any = None) -> Array:
    steps = np.round(input / _along(scale, input, axis)) + _along(zero_point, input, axis)
    return steps.clip(np.iinfo(output_dtype).min, np.iinfo(output_dtype).max)


@_in_numpy
def _dequantize(input: Array, scale: Array, zero_point: Any = 0, axis: Any = None) -> Array:
    return (input.astype(np.float32) - _along(zero_point, input, axis)) * _along(scale, input, axis)


def _along(values: Any, x: Array, axis: Any) -> Any:
    return np.reshape(values, [-1] + [1] * (x.ndim - 1 - axis % x.ndim)) if np.ndim(values) else values


def _by_channel(values: Any, x: Array) -> Any:
    return _along(values, x, 1)


# Products and norms.


@_in_torch("x", "weight", "bias")
def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


@_in_torch("x", "y")
def _matmul(x: torch.Tensor, y: torch.Tensor, transpose_x: bool, transpose_y: bool) -> torch.Tensor:
    return (x.mT if transpose_x and x.dim() > 1 else x) @ (y.mT if transpose_y and y.dim() > 1 else y)


@_in_numpy
def _einsum(values: list[Array], equation: str) -> torch.Tensor:
    return torch.einsum(equation, *map(tensor, values))


@_in_torch("x")
def _softmax(x: torch.Tensor, axis: int) -> torch.Tensor:
    return x.softmax(axis)


@_in_torch("query", "key", "value", "attn_mask")
def _scaled_dot_product_attention(query: Any, key: Any, value: Any, attn_mask: Any = None) -> torch.Tensor:
    """Unlike PyTorch's, this gives NaN for a row that is masked throughout."""
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return scores.softmax(-1) @ value


def _normalized(x: Array, axes: Sequence[int], epsilon: Array) -> Array:
    variance, mean = torch.var_mean(tensor(x), list(axes), correction=0, keepdim=True)
    return ((tensor(x) - mean) * (variance + float(epsilon)).rsqrt()).numpy()


@_in_numpy
def _layer_norm(x: Array, epsilon: Array, axes: Any = None, gamma: Any = None, beta: Any = None) -> Array:
    axes = range(x.ndim) if axes is None else [axis % x.ndim for axis in axes.tolist()]
    sizes = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    result = _normalized(x, axes, epsilon)
    result = result if gamma is None else result * gamma.reshape(sizes)
    return result if beta is None else result + beta.reshape(sizes)


@_in_numpy
def _instance_norm(x: Array, epsilon: Array, gamma: Any = 1, beta: Any = 0) -> Array:
    return _normalized(x, range(2, x.ndim), epsilon) * _by_channel(gamma, x) + _by_channel(beta, x)


@_in_numpy
def _batch_norm(x: Array, mean: Array, variance: Array, epsilon: Array, gamma: Any = 1, beta: Any = 0) -> Array:
    return (x - _by_channel(mean, x)) * _by_channel(gamma / np.sqrt(variance + epsilon), x) + _by_channel(beta, x)


# Windows.


def _padding(sizes: Any, spans: Any, strides: Any, pad_type: str, pad: Any) -> list[tuple[int, int]]:
    """Return the padding before and after each spatial axis. ``spans`` are the sizes of the dilated kernel."""
    if pad_type in ("custom", "valid"):
        return list(zip(pad[::2], pad[1::2], strict=True)) if pad_type == "custom" else [(0, 0)] * len(sizes)
    totals = (max(0, (-(-n // s) - 1) * s + k - n) for n, k, s in zip(sizes, spans, strides, strict=True))
    return [(x // 2, x - x // 2) if pad_type == "same" else (x - x // 2, x // 2) for x in totals]


def _padded(x: torch.Tensor, padding: Sequence[tuple[int, int]], value: float = 0) -> torch.Tensor:
    amounts = [amount for pair in reversed(padding) for amount in pair]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


@_in_torch("x", "weight", "bias")
def _conv(
    x: Any, weight: Any, strides: Any, pad_type: str, dilations: Any, groups: int, pad: Any = None, bias: Any = None
) -> torch.Tensor:
    spans = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilations, strict=True)]
    x, zeros = _padded(x, _padding(x.shape[2:], spans, strides, pad_type, pad)), [0] * len(spans)
    return torch.convolution(x, weight, bias, strides, zeros, dilations, False, zeros, groups)


@_in_torch("x", "weight", "bias")
def _conv_transpose(
    x: Any, weight: Any, strides: Any, pad_type: str, dilations: Any, groups: int, pad: Any = None, **more: Any
) -> torch.Tensor:
    zeros = [0] * (x.dim() - 2)
    full = torch.convolution(x, weight, None, strides, zeros, dilations, True, zeros, groups)
    if pad_type not in ("custom", "valid"):
        raise _unknown(f"conv_transpose with the padding {pad_type}")
    cuts = _padding(zeros, None, None, pad_type, pad)
    sizes = more.get("output_shape", [])[2:] or [n - sum(cut) for n, cut in zip(full.shape[2:], cuts, strict=True)]
    ends = zip(full.shape[2:], cuts, sizes, strict=True)
    result = _padded(full, [(-before, size + before - whole) for whole, (before, _), size in ends])
    return result + more["bias"].reshape(-1, *[1] * len(zeros)) if "bias" in more else result


def _windows(x: Any, kernel_sizes: Any, strides: Any, pad_type: str, pad: Any = None, ceil_mode: bool = False) -> Any:
    """Return a pooling's padding, and then the further padding that lets ``ceil_mode`` fill its last windows."""
    padding, more = _padding(x.shape[2:], kernel_sizes, strides, pad_type, pad), []
    for size, (before, after), kernel, stride in zip(x.shape[2:], padding, kernel_sizes, strides, strict=True):
        last = (size + before + after - kernel + (stride - 1) * ceil_mode) // stride
        last -= ceil_mode and before + after > 0 and last * stride >= size + before
        more.append((0, max(0, last * stride + kernel - size - before - after)))
    return padding, more


@_in_torch("x")
def _max_pool(x: torch.Tensor, **window: Any) -> torch.Tensor:
    for padding in _windows(x, **window):
        x = _padded(x, padding, -math.inf)
    return getattr(functional, f"max_pool{x.dim() - 2}d")(x, window["kernel_sizes"], window["strides"])


@_in_torch("x")
def _avg_pool(x: torch.Tensor, exclude_padding_from_average: bool = False, **window: Any) -> torch.Tensor:
    padding, more = _windows(x, **window)
    counted = _padded(torch.ones_like(x[:1, :1]), padding, not exclude_padding_from_average)
    pool = getattr(functional, f"avg_pool{x.dim() - 2}d")
    means = [
        pool(_padded(item, more), window["kernel_sizes"], window["strides"]) for item in (_padded(x, padding), counted)
    ]
    return means[0] / means[1]


# Resizing.


def _scaled_size(size: int, factor: float) -> int:
    return math.floor(np.float32(size) * np.float32(factor))


@_in_torch("x")
def _upsample_nearest_neighbor(x: torch.Tensor, scale_factor_height: float, scale_factor_width: float) -> torch.Tensor:
    for axis, factor in ((-2, scale_factor_height), (-1, scale_factor_width)):
        size = _scaled_size(x.shape[axis], factor)
        x = x.index_select(axis, torch.arange(size) * x.shape[axis] // size)
    return x


@_in_torch("x")
def _upsample_bilinear(
    x: Any, scale_factor_height: float, scale_factor_width: float, align_corners: bool, half_pixel_centers: Any = None
) -> torch.Tensor:
    is_centred = not align_corners if half_pixel_centers is None else half_pixel_centers
    for axis, factor in ((-2, scale_factor_height), (-1, scale_factor_width)):
        old, new = x.shape[axis], _scaled_size(x.shape[axis], factor)
        spacing = (old - 1) / max(new - 1, 1) if align_corners else old / new
        points = (torch.arange(new).double() * spacing + is_centred * (spacing - 1) / 2).clamp(0, old - 1)
        lower, upper = (x.index_select(axis, index.long()) for index in (points.floor(), points.ceil()))
        x = torch.lerp(lower, upper, points.frac().float().reshape(-1, *[1] * (-1 - axis)))
    return x


@_in_torch("x", "coordinates")
def _resample(
    x: Any, coordinates: Any, sampling_mode: str, padding_mode: str, padding_value: float, **grid: Any
) -> Any:
    """``reflection`` mirrors at the centres of the outer pixels, and ``symmetric`` at their edges."""
    if grid["coordinates_mode"] != "normalized_minus_one_to_one":
        raise _unknown(f"resample with the coordinates {grid['coordinates_mode']}")
    sizes = torch.tensor([x.shape[3], x.shape[2]])
    pixels = (coordinates + 1) / 2 * (sizes - 1) if grid["align_corners"] else ((coordinates + 1) * sizes - 1) / 2
    at_centres = padding_mode == "reflection"
    points = pixels / (sizes - 1).clamp(min=1) * 2 - 1 if at_centres else (2 * pixels + 1) / sizes - 1
    mode = {"constant": "zeros", "border": "border"}.get(padding_mode, "reflection")
    return functional.grid_sample(x - padding_value, points.float(), sampling_mode, mode, at_centres) + padding_value


@_in_torch("x")
def _pixel_shuffle(x: torch.Tensor, upscale_factor: int) -> torch.Tensor:
    return functional.pixel_shuffle(x, upscale_factor)


@_in_torch("x")
def _pixel_unshuffle(x: torch.Tensor, downscale_factor: int) -> torch.Tensor:
    return functional.pixel_unshuffle(x, downscale_factor)


@_in_numpy
def _crop(x: Array, crop_height: Array, crop_width: Array) -> Array:
    return x[..., crop_height[0] : x.shape[-2] - crop_height[1], crop_width[0] : x.shape[-1] - crop_width[1]]


# Shapes and indices.


@_in_numpy
def _reshape(x: Array, shape: Array) -> Array:
    """A size of 0 keeps the input's size on that axis, counted from the end."""
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist(), -len(shape))])


@_in_numpy
def _squeeze(x: Array, axes: Any = None) -> Array:
    return x.squeeze(None if axes is None else tuple(axis for axis in axes.tolist() if x.shape[axis] == 1))


@_in_numpy
def _concat(values: list[Array], axis: Array, interleave: Array) -> Array:
    parts = np.atleast_1d(*values) if len(values) > 1 else [np.atleast_1d(*values)]
    joined = np.concatenate(parts, int(axis))
    return np.stack(parts, axis % joined.ndim + 1).reshape(joined.shape) if interleave else joined


@_in_numpy
def _split(x: Array, axis: Array, num_splits: Any = None, split_sizes: Any = None) -> list[Array]:
    return np.split(x, int(num_splits) if split_sizes is None else split_sizes.cumsum()[:-1], int(axis))


@_in_numpy
def _range_1d(start: Array, end: Array, step: Array) -> Array:
    return np.arange(start, end, step)


@_in_numpy
def _one_hot(indices: Array, one_hot_vector_size: Array, axis: Array, on_value: Array, off_value: Array) -> Array:
    is_on = indices[..., None] == np.arange(int(one_hot_vector_size))
    return np.moveaxis(np.where(is_on, on_value, off_value), -1, int(axis))


@_in_numpy
def _gather(x: Array, indices: Array, axis: Array, batch_dims: Any = 0, validate_indices: Any = False) -> Array:
    if batch_dims:
        pairs = zip(x, indices, strict=True)
        return np.stack([_gather(row, own, axis % x.ndim - 1, batch_dims - 1) for row, own in pairs])
    return np.take(x, indices, int(axis))


@_in_numpy
def _gather_nd(x: Array, indices: Array, batch_dims: Any = 0, validate_indices: Any = False) -> Array:
    if batch_dims:
        return np.stack([_gather_nd(row, own, batch_dims - 1) for row, own in zip(x, indices, strict=True)])
    return x[tuple(np.moveaxis(indices, -1, 0))]


def _scattered(data: Array, places: tuple[Any, ...], updates: Array, mode: str) -> Array:
    result = data.copy()
    if mode == "update":
        result[places] = updates
    else:
        _REDUCTIONS[mode].at(result, places, updates)
    return result


@_in_numpy
def _scatter(data: Array, indices: Array, updates: Array, axis: Array, mode: str, validate_indices: Any = False) -> Any:
    return _scattered(data, (*[slice(None)] * (axis % data.ndim), indices), updates, mode)


@_in_numpy
def _scatter_along_axis(data: Array, indices: Array, updates: Array, axis: Array, mode: str, **_: Any) -> Array:
    places = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return _scattered(data, tuple(places), updates, mode)


@_in_numpy
def _scatter_nd(data: Array, indices: Array, updates: Array, mode: str, validate_indices: Any = False) -> Array:
    return _scattered(data, tuple(np.moveaxis(indices, -1, 0)), updates, mode)


def _unknown(what: str) -> etx.UnavailableError:
    return etx.UnavailableError(f"etx cannot evaluate Core ML's {what}.", "Verify it on a Mac.", code="no-runner")


KNOWN = INFERRED | set(OWN)
