"""These functions compute an operator from ones that the NPU has, where PyTorch's decomposition does not.

Each takes the operator's arguments, and returns ``NotImplemented`` for a case that it leaves alone.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from etx.graph import Constants, arguments, is_float, is_tensor, shape
from etx_plugin_qualcomm import _compat, operators

aten = torch.ops.aten


def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    ends = list(itertools.accumulate(sizes, initial=0))
    return [aten.slice.Tensor(x, dim, start, end) for start, end in itertools.pairwise(ends)]


def _power(x: Tensor, exponent: float) -> Any:
    forms: dict[float, Callable[[], Tensor]] = {
        1: x.clone,
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: x.sqrt,
        -0.5: x.rsqrt,
        -1: lambda: _reciprocal(x),
    }
    return forms[exponent]() if exponent in forms and x.is_floating_point() else NotImplemented


def _reciprocal(x: Tensor) -> Any:
    return torch.ones((), dtype=x.dtype) / x if x.is_floating_point() else NotImplemented


def _variance(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    axes = list(dim or range(x.dim()))
    count, centred = math.prod(x.shape[axis] for axis in axes), x - x.mean(axes, keepdim=True)
    variance, lost = (centred * centred).mean(axes, keepdim=keepdim), 1 if correction is None else correction
    return variance * (count / (count - lost) if count > lost else math.nan) if lost else variance


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    """The usual formula has the exponential of ``x``, whose range no 16 bits hold."""
    return x.relu() + ((-x.abs()).exp() + 1).log() if beta == 1 and threshold >= 20 else NotImplemented


def _log_softmax(x: Tensor, dim: int, dtype: Any = None) -> Any:
    """QNN's own operator cuts off the results that are far below 0."""
    if dtype or not x.dim():
        return NotImplemented
    below = x - x.amax(dim, keepdim=True)
    return below - below.exp().sum(dim, keepdim=True).log()


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: Any, eps: float, *__: Any
) -> Any:
    """An image's norm becomes a depthwise convolution, in which each channel's factor has a scale of its own."""
    if training or mean is None:
        return NotImplemented
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    offset = -mean * factor + (0 if bias is None else bias)
    if x.dim() == 4:
        return functional.conv2d(x, factor.reshape(-1, 1, 1, 1), offset, groups=len(factor))
    sizes = [-1, *[1] * (x.dim() - 2)]
    return x * factor.reshape(sizes) + offset.reshape(sizes)


def _instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, _: Any, is_own: bool, __: Any, eps: float, *___: Any
) -> Any:
    return functional.group_norm(x, x.shape[1], weight, bias, eps) if is_own and mean is None else NotImplemented


def _adaptive_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    old, new = x.shape[-2:], (sizes[0], sizes[-1])
    if new == (1, 1):
        return x.mean([-2, -1], keepdim=True)
    if all(a % b == 0 for a, b in zip(old, new, strict=True)):
        return functional.avg_pool2d(x, [a // b for a, b in zip(old, new, strict=True)])
    for before, after in zip(reversed(old), reversed(new), strict=True):
        matrix = functional.adaptive_avg_pool1d(torch.eye(before, dtype=x.dtype), after)
        x = functional.linear(x, matrix.t().contiguous()).transpose(-1, -2)
    return x


def _same_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: str = "valid",
    dilation: Any = (1,),
    groups: int = 1,
) -> Tensor:
    spans = [
        step * (size - 1) * (padding == "same")
        for step, size in zip((dilation[0], dilation[-1]), weight.shape[2:], strict=True)
    ]
    if any(span % 2 for span in spans):
        x, spans = functional.pad(x, [end for span in spans[::-1] for end in (span // 2, span - span // 2)]), [0, 0]
    return functional.conv2d(x, weight, bias, stride, [span // 2 for span in spans], dilation, groups)


def _as_2d(
    pool: Callable[..., Tensor], x: Tensor, size: Any, stride: Any = (), padding: Any = (0,), *rest: Any
) -> Tensor:
    return pool(x.unsqueeze(-2), [1, *size], [1, *(stride or size)], [0, *padding], *rest).squeeze(-2)


def _corrected_pool(always: bool, x: Tensor, size: Any, stride: Any, padding: Any, *rest: Any) -> Any:
    """Divide each window by its full size, and correct the results with a constant.

    QNN does not count as PyTorch does in a window that overhangs the image, or if a pad precedes the pool's own.
    """
    ones = torch.ones(1, *x.shape[-2:], dtype=x.dtype)
    wanted = functional.avg_pool2d(ones, size, stride or size, padding, *rest)
    (rows, columns), steps, edges = ([item[0], item[-1]] for item in (size, stride or size, padding))
    reach = [
        (count - 1) * step + window
        for count, step, window in zip(wanted.shape[1:], steps, (rows, columns), strict=True)
    ]
    after = [far - edge - have for far, edge, have in zip(reach, edges, x.shape[-2:], strict=True)]
    if not always and all(more <= edge for more, edge in zip(after, edges, strict=True)):
        return NotImplemented
    after = [max(more, 0) for more in after]

    def pooled(y: Tensor) -> Tensor:
        return functional.avg_pool2d(functional.pad(y, [edges[1], after[1], edges[0], after[0]]), size, steps)

    return pooled(x) * (wanted / pooled(ones))


def _pad(x: Tensor, amounts: Sequence[int], value: float = 0) -> Any:
    """Negative amounts become slices."""
    for place, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        if min(before, after) < 0:
            x = aten.slice.Tensor(x, -place, max(-before, 0), x.shape[-place] + min(after, 0))
    return aten.constant_pad_nd.default(x, [max(item, 0) for item in amounts], value) if max(amounts) > 0 else x


def _circular_pad(x: Tensor, amounts: Sequence[int]) -> Any:
    if min(amounts) < 0:
        return NotImplemented
    for place, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        parts = [x.narrow(-place, -before, before)] if before else []
        x = torch.cat([*parts, x, *([x.narrow(-place, 0, after)] if after else [])], -place)
    return x


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    for shift, dim in zip(shifts, dims, strict=False):
        if cut := -shift % x.shape[dim]:
            x = torch.cat(_split(x, [cut, x.shape[dim] - cut], dim)[::-1], dim)
    return x.clone() if dims else NotImplemented


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return functools.reduce(lambda y, dim: y.index_select(dim, torch.arange(y.shape[dim] - 1, -1, -1)), dims, x.clone())


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    sizes = [1] * (len(counts) - x.dim()) + list(x.shape)
    pairs = list(zip(counts, sizes, strict=True))
    spread = x.reshape([item for size in sizes for item in (1, size)]).expand([item for pair in pairs for item in pair])
    return spread.reshape([count * size for count, size in pairs])


def _slice_scatter(x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    taken = range(x.shape[dim])[start:end:step]
    if step != 1 or not taken or part.dtype != x.dtype:
        return NotImplemented
    before, _, after = _split(x, [taken.start, len(taken), x.shape[dim] - taken.stop], dim)
    return torch.cat([item for item in (before, part, after) if item.numel()], dim)


def _copy(x: Tensor, source: Tensor, *_: Any) -> Any:
    return source.expand(x.shape).clone() if source.dtype == x.dtype else NotImplemented


def _cast(dtype: torch.dtype, x: Tensor, *_: Any, **__: Any) -> Tensor:
    """Every spelling of a cast or a copy becomes one, which keeps no special memory layout."""
    return x.clone() if x.dtype == dtype else _compat.ATEN_CAST(x, dtype=dtype)


def _look_up(axis: int, positions: Any, result: Sequence[int], x: Tensor, indices: Sequence[Any]) -> Tensor:
    """Index neighbouring axes with constants, given as ``positions`` in those axes joined, or None for all."""
    x = x.flatten(axis, axis + sum(index is not None for index in indices) - 1)
    if positions is not None:
        x = x.index_select(axis, torch.from_numpy(positions))
    return x.reshape(result)


def _index(node: Node, constants: Constants) -> Callable[..., Any] | None:
    x, indices = node.args[:2]
    axes = [axis for axis, index in enumerate(indices) if index is not None]  # type: ignore[arg-type]
    given = [constants.get(indices[axis]) for axis in axes]  # type: ignore[index]
    if axes != list(range(axes[0], axes[-1] + 1)) or any(item is None or item.dtype == torch.bool for item in given):
        return None
    sizes = shape(x)[axes[0] : axes[-1] + 1]  # type: ignore[arg-type]
    every = torch.arange(math.prod(sizes))
    positions = every.reshape(sizes)[tuple(given)].flatten()
    return functools.partial(
        _look_up, axes[0], None if torch.equal(positions, every) else positions.numpy(), shape(node)
    )


def _scaled(target: Any, x: Any, other: Any, alpha: float = 1) -> Tensor:
    return target(x, other * alpha)


def _with_one_type(target: Any, dtype: torch.dtype, *args: Any) -> Tensor:
    return target(*(_cast(dtype, x) if isinstance(x, Tensor) and x.dtype != dtype else x for x in args))


_CASTS = (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.to.other, aten.type_as.default)
_EXTREMES: dict[Any, Any] = {aten.max.dim: aten.amax.default, aten.min.dim: aten.amin.default}
_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.split_with_sizes.default: _split,
    aten.pow.Tensor_Scalar: _power,
    aten.reciprocal.default: _reciprocal,
    aten.var.correction: _variance,
    aten.log_softmax.int: _log_softmax,
    aten.softplus.default: _softplus,
    aten.batch_norm.default: _batch_norm,
    aten.instance_norm.default: _instance_norm,
    aten.adaptive_avg_pool2d.default: _adaptive_pool,
    aten.conv2d.padding: _same_convolution,
    aten.max_pool1d.default: functools.partial(_as_2d, aten.max_pool2d.default),
    aten._pad_circular.default: _circular_pad,
    aten.roll.default: _roll,
    aten.flip.default: _flip,
    aten.repeat.default: _repeat,
    aten.slice_scatter.default: _slice_scatter,
    aten.copy.default: _copy,
    aten.addmm.default: lambda bias, a, b, beta=1, alpha=1: a @ b + bias if beta == alpha == 1 else NotImplemented,
}


def find(node: Node, constants: Constants) -> Callable[..., Any] | None:
    """Return the function that should replace ``node``, if there is one."""
    name, given = operators.kind(node), arguments(node)
    if node.target is aten.index.Tensor:
        return _index(node, constants)
    if node.target is aten.constant_pad_nd.default and min(given["pad"], default=0) < 0:
        return _pad
    if node.target is aten.avg_pool2d.default:
        is_padded = operators.kind(node.all_input_nodes[0]) == "pad" and any(given["padding"])
        always = bool(given["divisor_override"]) or (is_padded and not given["count_include_pad"])
        if always or given["ceil_mode"]:
            return lambda x, *_, **__: _corrected_pool(always, x, *list(given.values())[1:])
    if node.target in _EXTREMES and all(user.args[1] == 0 for user in node.users):
        return lambda x, dim, keepdim=False: [_EXTREMES[node.target](x, [dim], keepdim)]
    is_cast = node.target in _CASTS or (name in ("cast", "clone") and given.get("memory_format") is torch.channels_last)
    if is_cast and is_tensor(node):
        return functools.partial(_cast, node.meta["val"].dtype)
    if name in operators.ARITHMETIC and is_float(node) and not given.get("rounding_mode"):
        if given.get("alpha", 1) != 1:
            return functools.partial(_scaled, node.target)
        if not all(map(is_float, node.all_input_nodes)) and not node.kwargs:
            return functools.partial(_with_one_type, node.target, node.meta["val"].dtype)
    return _SUBSTITUTES.get(node.target)
