"""``xnnpack/moves``: operators that only move values, as the slices, joins, pads and transposes that XNNPACK runs.

None of them multiplies by 0, so an infinity stays where it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from etx.graph import Match, Rule, is_pointwise, make_pass, packet_name, shape, trace
from etx_plugin_xnnpack import _compat
from etx_plugin_xnnpack.substituting import Substitute, has_fixed_sizes, is_channels_last, rule

aten = torch.ops.aten
# A row of fewer elements than this is slow to copy, and up to so many slices are joined.
_NARROW, _MOST_SLICES = 8, 16


def _join(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(parts), axis) if parts[1:] else parts[0]


def _part(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    return x if length == x.shape[axis] else aten.slice(x, axis, start, start + length)


def _fit(x: Tensor, axis: int, before: int, length: int) -> Tensor:
    """Put ``before`` zeros in front along an axis, and cut or pad the end to ``length``."""
    x = _part(x, axis, 0, min(x.shape[axis], length - before))
    after = length - before - x.shape[axis]
    return torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - axis) + [before, after]) if before or after else x


def _in_three_axes(x: Tensor, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)


def _taps(x: Tensor, kernel: int, step: int, dilation: int, count: int) -> Tensor:
    """Read ``count`` windows along the second of three axes. The result has the axes outer, tap, window and inner."""
    blocks = count + (kernel - 1) * dilation // step
    phases = _fit(x, 1, 0, blocks * step).unflatten(1, (blocks, step)).transpose(1, 2)
    stretch = step if dilation == 1 else 1
    places = [(divmod(tap * dilation, step), min(stretch, kernel - tap)) for tap in range(0, kernel, stretch)]
    return _join([_part(_part(phases, 1, phase, taps), 2, block, count) for (block, phase), taps in places], 1)


def _overlap(x: Tensor, step: int, dilation: int, length: int) -> Tensor:
    """Add up windows at their places. This is the reverse of ``_taps``."""
    kernel, count = x.shape[1:3]
    blocks, stretch = count + (kernel - 1) * dilation // step, step if dilation == 1 else 1
    total: Any = None
    for tap in range(0, kernel, stretch):
        (block, phase), taps = divmod(tap * dilation, step), _part(x, 1, tap, min(stretch, kernel - tap))
        placed = torch.constant_pad_nd(taps, (0, 0, block, blocks - count - block, phase, step - phase - taps.shape[1]))
        total = placed if total is None else total + placed
    return _fit(total.transpose(1, 2).flatten(1, 2), 1, 0, length)


def _windows(sizes: Sequence[int], *settings: Sequence[int]) -> list[tuple[int, int, int, int, int]]:
    """Return the kernel, the dilation, the padding, the step and the number of windows, for each of the two axes."""
    both = zip(sizes, *(list(setting) * (2 // len(setting)) for setting in settings), strict=True)
    return [(k, d, p, s, (size + 2 * p - d * (k - 1) - 1) // s + 1) for size, k, d, p, s in both]


def _is_too_many(sides: Sequence[Sequence[int]]) -> bool:
    return any(-(-kernel // (step if dilation == 1 else 1)) > _MOST_SLICES for kernel, dilation, _, step, _ in sides)


def _im2col(x: Tensor, *settings: Sequence[int]) -> Any:
    if _is_too_many(sides := _windows(x.shape[-2:], *settings)):
        return None
    (tall, down, above, step, rows), (wide, across, beside, stride, columns) = sides
    y = torch.constant_pad_nd(x, (beside, beside, above, above)) if above or beside else x
    # Columns come first, while the tensor is small, since their rows are the short ones.
    y = _taps(y.reshape(-1, y.shape[-1], 1), wide, stride, across, columns).reshape(-1, y.shape[-2], wide, columns)
    y = _taps(y.flatten(2), tall, step, down, rows).reshape(-1, rows, wide, columns).transpose(1, 2)
    return y.reshape(*x.shape[:-3], -1, rows * columns)


def _col2im(x: Tensor, sizes: Sequence[int], *settings: Sequence[int]) -> Any:
    if _is_too_many(sides := _windows(sizes := list(sizes) * (2 // len(sizes)), *settings)):
        return None
    (tall, down, above, step, rows), (wide, across, beside, stride, columns) = sides
    # With the channels last, every copy is of long rows.
    y = x.reshape(-1, x.shape[-2] // (tall * wide), tall, wide, rows, columns).permute(0, 2, 4, 3, 5, 1)
    y = _overlap(y.flatten(0, 2), stride, across, sizes[1] + beside)
    y = _part(y, 1, beside, sizes[1]).reshape(-1, tall, rows, sizes[1] * y.shape[-1])
    y = _part(_overlap(y, step, down, sizes[0] + above), 1, above, sizes[0])
    return y.reshape(y.shape[0], *sizes, -1).permute(0, 3, 1, 2).reshape(*x.shape[:-2], -1, *sizes)


def _unfold(x: Tensor, axis: int, size: int, step: int) -> Any:
    axis, shifts = axis % x.dim(), -(-size // step)
    count, sizes = (x.shape[axis] - size) // step + 1, list(x.shape)
    if shifts > _MOST_SLICES:
        return None
    blocks = _fit(_in_three_axes(x, axis), 1, 0, (count + shifts - 1) * step).unflatten(1, (-1, step))
    parts = [_part(_part(blocks, 1, n, count), 2, 0, min(step, size - n * step)) for n in range(shifts)]
    return _join(parts, 2).transpose(2, 3).reshape(*sizes[:axis], count, *sizes[axis + 1 :], size)


def _strided_slice(x: Tensor, axis: int, start: Any, end: Any, step: int) -> Any:
    if step == 1:
        return None
    places, axis, sizes = range(x.shape[axis])[start:end:step], axis % x.dim(), list(x.shape)
    sizes[axis], (block, phase) = len(places), divmod(places[0], step)
    blocks = _fit(_in_three_axes(x, axis), 1, 0, -(-x.shape[axis] // step) * step).unflatten(1, (-1, step))
    if blocks.shape[-1] >= _NARROW:
        return _part(_part(blocks, 2, phase, 1), 1, block, len(places)).reshape(sizes)
    return _part(_part(blocks.permute(2, 0, 1, 3), 0, phase, 1), 2, block, len(places)).reshape(sizes)


def _select(x: Tensor, axis: int, place: int) -> Tensor | None:
    if x.dim() == 1 or x.shape[axis] == 1:  # A single number, or a view.
        return None
    return _part(x, axis, place % x.shape[axis], 1).squeeze(axis)


def _reversed(x: Tensor, axis: int) -> Tensor:
    length = x.shape[axis]
    if length <= 4:
        return _join([_part(x, axis, place, 1) for place in reversed(range(length))], axis)
    places = torch.from_numpy(np.arange(length - 1, -1, -1))
    if math.prod(x.shape[axis + 1 :]) < _NARROW <= math.prod(x.shape[:axis]):
        return _in_three_axes(x, axis).transpose(0, 1).index_select(0, places).transpose(0, 1).reshape(x.shape)
    return x.index_select(axis, places)


def _flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = _reversed(x, axis % x.dim())
    return x.clone()


def _roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Tensor:
    if not axes:
        return _roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        if cut := -shift % x.shape[axis]:
            x = _join([_part(x, axis, cut, x.shape[axis] - cut), _part(x, axis, 0, cut)], axis)
    return x.clone()


def _triangle(is_lower: bool, x: Tensor, diagonal: int) -> Any:
    """Cut the matrices into rows of one more element, which all end or start at the diagonal, and pad those with zeros.

    Rows of one element less then undo the slant.
    """
    size = x.shape[-1]
    if x.shape[-2] != size or size < _NARROW or not -2 < diagonal < 2:
        return None
    before = size - diagonal if is_lower else -diagonal
    slanted = _window(x.reshape(-1, size * size), -before, size * (size + 1)).reshape(-1, size + 1)
    padded = torch.constant_pad_nd(slanted, (0, size)).reshape(-1, size * (2 * size + 1))
    return _part(_window(padded, before, 2 * size * size).reshape(-1, 2 * size), 1, 0, size).reshape(x.shape)


def _window(rows: Tensor, start: int, length: int) -> Tensor:
    """Return ``length`` elements of each row from ``start`` on, with zeros outside the row."""
    if start > 0:
        rows = _part(rows, 1, start, min(length, rows.shape[1] - start))
    return _fit(rows, 1, max(-start, 0), length)


def _pad(x: Tensor, pads: Sequence[int], mode: str, _value: Any) -> Any:
    if mode == "constant" or min(pads, default=-1) < 0:
        return None
    for axis, before, after in zip(reversed(range(x.dim())), pads[::2], pads[1::2], strict=False):
        size = x.shape[axis]
        ends = {"reflect": (1, size - 1 - after), "circular": (size - before, 0), "replicate": (0, size - 1)}[mode]
        sides = [_border(x, axis, mode, *side) for side in zip(ends, (before, after), strict=True)]
        x = _join([*sides[0], x, *sides[1]], axis)
    return x.clone()


def _border(x: Tensor, axis: int, mode: str, start: int, length: int) -> list[Tensor]:
    if not length:
        return []
    if mode == "replicate":
        return [_expand(_part(x, axis, start, 1), [length if n == axis else -1 for n in range(x.dim())])]
    part = _part(x, axis, start, length)
    return [_reversed(part, axis) if mode == "reflect" else part]


def _expand(x: Tensor, sizes: Sequence[int], _implicit: Any = False) -> Tensor:
    """Multiply by ones, since XNNPACK repeats only as it broadcasts. Each axis has its own, so that they are few."""
    x = x.reshape(*[1] * (len(sizes) - x.dim()), *x.shape) if len(sizes) > x.dim() else x
    for axis in reversed(range(x.dim())):
        if sizes[axis] > x.shape[axis]:
            rows, shape = _in_three_axes(x, axis), [*x.shape[:axis], sizes[axis], *x.shape[axis + 1 :]]
            ones = torch.from_numpy(np.ones((sizes[axis], 1), np.float32))
            if sizes[axis] * rows.shape[2] < _NARROW <= rows.shape[0]:
                x = (rows.reshape(1, -1) * ones).reshape(-1, *rows.shape[::2]).transpose(0, 1).reshape(shape)
            else:
                x = (rows * ones).reshape(shape)
    return x


def _each_repeated(x: Tensor, times: int, axis: int | None, _size: Any = None) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis % x.dim())
    rows = x.reshape(math.prod(x.shape[: axis + 1]), 1, -1)
    return _expand(rows, [-1, times, -1]).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])


def _repeat(x: Tensor, times: Sequence[int]) -> Tensor:
    sizes = [1] * (len(times) - x.dim()) + list(x.shape)
    for axis in reversed(range(len(times))):
        x = _expand(x.reshape(math.prod(sizes[:axis]), 1, -1), [-1, times[axis], -1]) if times[axis] > 1 else x
    return x.reshape([size * count for size, count in zip(sizes, times, strict=True)]).clone()


def _nearest(x: Tensor, sizes: Any, scales: Any) -> Any:
    factors = scales or [after / before for before, after in zip(x.shape[2:], sizes, strict=True)]
    if any(factor % 1 for factor in factors):
        return None
    y = x.movedim(1, -1) if x.shape[1] >= _NARROW else x
    first = 2 if y is x else 1
    for axis in reversed(range(len(factors))):
        y = _each_repeated(y, int(factors[axis]), first + axis) if factors[axis] > 1 else y
    return (y if first == 2 else y.movedim(-1, 1)).contiguous()


def _copies(match: Match) -> bool:
    """An operator that broadcasts needs no copy, and one that drops its copy needs no product."""
    grows = match.node.meta["val"].numel() > match["self"].meta["val"].numel()
    is_read_whole = any(not is_pointwise(user) and packet_name(user) != "matmul" for user in match.node.users)
    return has_fixed_sizes(match) and grows and is_read_whole and match["self"] not in match.constants


def _on_channels_last(x: Tensor, axis: int, *rest: Any) -> Any:
    found = _strided_slice(x.permute(0, 2, 3, 1), (0, 3, 1, 2)[axis], *rest)
    return found if found is None else found.permute(0, 3, 1, 2)


_TABLE: dict[Any, Substitute] = {
    aten.im2col.default: _im2col,
    aten.col2im.default: _col2im,
    aten.unfold.default: _unfold,
    aten.slice.Tensor: _strided_slice,
    aten.select.int: _select,
    aten.flip.default: _flip,
    aten.roll.default: _roll,
    aten.tril.default: functools.partial(_triangle, True),
    aten.triu.default: functools.partial(_triangle, False),
    aten.pad.default: _pad,
    aten.repeat.default: _repeat,
    aten.repeat_interleave.self_int: _each_repeated,
    **{getattr(aten, f"upsample_nearest{rank}d").vec: _nearest for rank in (1, 2, 3)},
}


def _one_hot(match: Match) -> Node:
    """Write ones into zeros, in the type that the result is cast to. Lowering would compare with every class."""
    user, *others = match.node.users
    is_cast = not others and user.target in (aten.to.dtype, _compat.ATEN_CAST) and match.editor.may_change(user)
    dtype, sizes = (user if is_cast else match.node).meta["val"].dtype, shape(match.node)

    def function(x: Tensor) -> Tensor:
        return torch.zeros(sizes, dtype=dtype).scatter(-1, x[..., None], 1)

    match.editor.replace(user if is_cast else match.node, trace(match.add, match.constants, function, match["self"]))
    return match.node


def _has_fixed_classes(match: Match) -> bool:
    return len(sizes := shape(match.node)) > 1 and all(isinstance(size, int) and size > 0 for size in sizes)


def _is_slow(match: Match) -> bool:
    is_plain = match.arguments.get("mode") == "constant" or (
        match.node.target is aten.slice.Tensor and match["step"] == 1
    )
    return not is_plain and has_fixed_sizes(match)


run = make_pass(
    rule({aten.slice.Tensor: _on_channels_last}, lambda match: _is_slow(match) and is_channels_last(match["self"])),
    rule(_TABLE, _is_slow),
    rule({aten.expand.default: _expand, aten.expand_as.default: lambda x, other: _expand(x, other.shape)}, _copies),
    Rule(aten.one_hot.default, _one_hot, where=_has_fixed_classes),
)
