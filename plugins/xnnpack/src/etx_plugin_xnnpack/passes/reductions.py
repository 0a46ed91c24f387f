"""``xnnpack/reductions``: sums, means, extremes and what is made of them, as linears and pools that XNNPACK runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from etx.graph import Match, make_pass, shape
from etx_plugin_xnnpack.substituting import Substitute, has_fixed_sizes, is_channels_last, rule
from etx_plugin_xnnpack.workarounds import means

aten = torch.ops.aten
_ONE = torch.ones(())
# A linear adds its terms one after another, so a longer row loses digits. Its weights would also take room.
_LONGEST_ROW = 4096
# A row of more elements than this is summed faster in two steps, the first of which leaves one of these widths.
_SHORT_ROW, _WIDTHS = 1024, (64, 32, 16)


def _axes(x: Tensor, dims: Any) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return sorted(axis % x.dim() for axis in listed)


def _reduce(function: Callable[[Tensor], Tensor], x: Tensor, dims: Any, keepdim: bool) -> Tensor:
    """Reduce with ``function``, which takes three axes and reduces the second."""
    axes = _axes(x, dims)
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    while axes:  # Neighbouring axes count as one.
        first = last = axes.pop()
        while axes and axes[-1] == first - 1:
            first = axes.pop()
        before, middle, after = x.shape[:first], math.prod(x.shape[first : last + 1]), x.shape[last + 1 :]
        if middle > 1:
            x = function(x.reshape(math.prod(before), middle, math.prod(after))).reshape(*before, 1, *after)
    return x.reshape(sizes)


def _lanes(x: Tensor) -> int:
    """Return into how many columns to fold a long last axis, or 0. The kernels work on many columns at once."""
    _, count, inner = x.shape
    return next((width for width in _WIDTHS if inner == 1 and count % width == 0 and count >= 4 * width), 0)


def _sum_of(x: Tensor, is_mean: bool = False) -> Tensor:
    outer, count, inner = x.shape
    if count > _SHORT_ROW and (width := _lanes(x)):
        return _sum_of(_sum_of(x.reshape(outer, -1, width), is_mean).reshape(outer, width, 1), is_mean)
    if inner == 1 and count <= _LONGEST_ROW:
        total = functional.linear(x.reshape(outer, count), torch.from_numpy(np.ones((1, count), np.float32)))
        return total / count if is_mean else total
    mean = aten.mean.dim(x.reshape(1, outer, 1, count, inner), means.AXES)
    return mean if is_mean else mean * count


def _largest_of(x: Tensor) -> Tensor:
    """Pool with the other axes as channels. XNNPACK wants those last, as they are unless the last axis is reduced."""
    outer, count, inner = x.shape
    if count > max(_WIDTHS) and (width := _lanes(x)):
        return _largest_of(_largest_of(x.reshape(outer, -1, width)).reshape(outer, width, 1))
    image = x.reshape(1, outer, count, 1) if inner == 1 else x.reshape(outer, count, 1, inner).permute(0, 3, 1, 2)
    return functional.max_pool2d(image, (count, 1))


def _sum(x: Tensor, dims: Any = None, keepdim: bool = False, _dtype: Any = None) -> Tensor:
    return _reduce(_sum_of, x, dims, keepdim)


def _mean(x: Tensor, dims: Any = None, keepdim: bool = False, _dtype: Any = None) -> Tensor:
    return _reduce(functools.partial(_sum_of, is_mean=True), x, dims, keepdim)


def _amax(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(_largest_of, x, dims, keepdim)


def _amin(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    return -_amax(-x, dims, keepdim)


def _variance_and_mean(x: Tensor, dims: Any, correction: Any, keepdim: bool, has_root: bool = False) -> Any:
    count, correction = math.prod(x.shape[axis] for axis in _axes(x, dims)), 1 if correction is None else correction
    if count <= correction:
        return None
    # The second mean is the rounding of the first, which would be all the variance of a constant.
    mean = _mean(x, dims, True)
    rest = _mean(centred := x - mean, dims, True)
    variance = _sum((centred - rest) ** 2, dims, keepdim) / (count - correction)
    return variance.sqrt() if has_root else variance, (mean + rest).reshape(variance.shape)


def _variance(x: Tensor, dims: Any, correction: Any, keepdim: bool, has_root: bool = False) -> Any:
    found = _variance_and_mean(x, dims, correction, keepdim, has_root)
    return found if found is None else found[0]


def _norm(x: Tensor, order: Any, dims: Any = None, keepdim: bool = False, _dtype: Any = None) -> Any:
    if order in (None, 2):
        return _sum(x**2, dims, keepdim).sqrt()
    return (_sum if order == 1 else _amax)(x.abs(), dims, keepdim) if order in (1, math.inf) else None


def _shifted(x: Tensor, dims: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the largest value, the distances from it, and the logarithm of the sum of their exponentials."""
    largest = _amax(x, dims, True).clamp(-3e38, 3e38)
    return largest, (distances := x - largest), _sum(distances.exp(), dims, True).log()


def _logsumexp(x: Tensor, dims: Any, keepdim: bool) -> Tensor:
    largest, _, rest = _shifted(x, dims)
    return largest + rest if keepdim else (largest + rest).squeeze(_axes(x, dims))


def _log_softmax(x: Tensor, dim: int, _dtype: Any) -> Tensor:
    _, distances, rest = _shifted(x, dim)
    return distances - rest


def _softmax(x: Tensor, dim: int, _dtype: Any) -> Any:
    if dim % x.dim() == x.dim() - 1:  # Once the channels are last.
        return x.softmax(-1)
    growth = (x - _amax(x, dim, True)).exp()
    return growth * torch.div(_ONE, _sum(growth, dim, True))


def _cosine_similarity(a: Tensor, b: Tensor, dim: int, eps: float) -> Any:
    if a.dim() != b.dim() or a.shape[dim] != b.shape[dim]:
        return None
    return _sum(a * b, dim) / _norm(a, 2, dim).clamp(min=eps) / _norm(b, 2, dim).clamp(min=eps)


_TABLE: dict[Any, Substitute] = {
    **{aten.sum.dim_IntList: _sum, aten.mean.dim: _mean, aten.amax.default: _amax, aten.amin.default: _amin},
    **{aten.sum.default: lambda x, _: _sum(x), aten.mean.default: lambda x, _: _mean(x)},
    **{aten.max.default: _amax, aten.min.default: _amin},
    **{aten.max.dim: lambda *given: (_amax(*given), None), aten.min.dim: lambda *given: (_amin(*given), None)},
    **dict.fromkeys((aten.var.dim, aten.var.correction), _variance),
    **dict.fromkeys((aten.std.dim, aten.std.correction), functools.partial(_variance, has_root=True)),
    **dict.fromkeys((aten.var_mean.dim, aten.var_mean.correction), _variance_and_mean),
    **dict.fromkeys((aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim), _norm),
    **{aten.logsumexp.default: _logsumexp, aten.log_softmax.int: _log_softmax, aten.softmax.int: _softmax},
    aten.cosine_similarity.default: _cosine_similarity,
}


def _channels_last(target: Any) -> Substitute:
    """Return the substitute for an image whose channels are last, so that it is not transposed first."""
    position = 1 if target in (aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim) else 0

    def substitute(x: Tensor, *given: Any) -> Any:
        axes = _axes(x, given[position])
        moved = [(0, 3, 1, 2)[axis] for axis in axes]
        own = moved[0] if isinstance(given[position], int) else moved
        found = _TABLE[target](x.permute(0, 2, 3, 1), *given[:position], own, *given[position + 1 :])
        results: Sequence[Any] = found if isinstance(found, tuple) else [found]
        back = [item.permute(0, 3, 1, 2) if torch.is_tensor(item) and item.dim() == 4 else item for item in results]
        return tuple(back) if isinstance(found, tuple) else back[0]

    return substitute


def _is_slow(match: Match) -> bool:
    """Leave out what XNNPACK takes as it is, and the means that ``xnnpack/layer-norm`` knows as parts of a norm."""
    if not has_fixed_sizes(match):
        return False
    if match.node.target in (aten.max.dim, aten.min.dim):
        return not any(user.args[1] and user.users for user in match.node.users)
    if match.node.target is aten.softmax.int:
        return match["dim"] not in (-1, len(shape(match.node)) - 1)
    if match.node.target is not aten.mean.dim:
        return True
    rank, dims = len(shape(match["self"])), match["dim"] or ()
    axes = sorted(axis % rank for axis in dims)
    is_taken = match["keepdim"] and rank > 1 and (axes == [rank - 1] or (rank, axes) == (4, [2, 3]))
    return not is_taken and not (rank > 4 and dims == means.AXES)


def _is_of_an_image(match: Match) -> bool:
    """Without ``keepdim``, only these leave the other axes in the same order under both layouts."""
    dims = match.arguments.get("dim")
    if dims is None or "x1" in match.arguments or not is_channels_last(match["self"]) or not _is_slow(match):
        return False
    return _axes(match["self"].meta["val"], dims) in ([1], [2, 3], [1, 2, 3]) or match.arguments.get("keepdim", False)


run = make_pass(rule({target: _channels_last(target) for target in _TABLE}, _is_of_an_image), rule(_TABLE, _is_slow))
