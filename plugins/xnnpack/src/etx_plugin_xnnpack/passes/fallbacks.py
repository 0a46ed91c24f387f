"""``xnnpack/fallbacks``: operators that stay on the runtime's own kernels, in the forms in which those are fastest.

XNNPACK can neither select nor index. The kernels that can are several times faster on one axis, on whole rows, and on
operands of one shape, because they otherwise work out the coordinates of each element.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etx.graph import Match, Rule, is_tensor, make_pass, shape, trace
from etx_plugin_xnnpack.substituting import Substitute, has_fixed_sizes, rule

aten = torch.ops.aten
# With fewer elements, the added operators would cost more than they save. The same holds for shorter rows.
_FEWEST_ELEMENTS, _SHORTEST_ROW = 4096, 4
_LARGEST = torch.finfo(torch.float32).max


def _whole(value: Any, sizes: Sequence[int]) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full(tuple(sizes), value, dtype=torch.float32)
    return value if value.shape == tuple(sizes) else value.expand(sizes)


def _where(mask: Tensor, chosen: Any, other: Any) -> Any:
    """Look up whole rows if the mask repeats along some axes. Unlike a product with the mask, this removes a NaN."""
    sizes = torch.broadcast_shapes(*(x.shape for x in (mask, chosen, other) if isinstance(x, Tensor)))
    own = (1,) * (len(sizes) - mask.dim()) + tuple(mask.shape)
    order = sorted(range(len(sizes)), key=lambda axis: own[axis] == 1)
    count, width = mask.numel(), math.prod(sizes) // mask.numel()
    if width < _SHORTEST_ROW:
        return torch.where(_whole(mask, sizes), _whole(chosen, sizes), _whole(other, sizes))

    def rows(x: Any) -> Tensor:
        if isinstance(x, Tensor) and x.numel() > 1:
            return _whole(x, sizes).permute(order).reshape(count, width)
        return _whole(x.reshape(1, 1) if isinstance(x, Tensor) else x, (1, width))

    def numbers(x: Tensor, start: int) -> Tensor:
        return torch.arange(start, start + count) if len(x) > 1 else torch.full((count,), start)

    first, second = rows(chosen), rows(other)
    places = torch.where(mask.reshape(-1), numbers(first, 0), numbers(second, len(first)))
    found = torch.cat([first, second]).index_select(0, places).reshape([sizes[axis] for axis in order])
    return found.permute([order.index(axis) for axis in range(len(order))]).contiguous()


def _nan_to_num(x: Tensor, nan: Any, highest: Any, lowest: Any) -> Tensor:
    """A clamp turns an infinity into the largest number. Any other replacement must leave larger numbers alone."""
    result = x.clamp(-_LARGEST, _LARGEST)
    for infinity, value in ((math.inf, highest), (-math.inf, lowest)):
        result = result if value is None else _where(x == infinity, value, result)
    return _where(x.isnan(), nan or 0, result)


def _flat_places(sizes: Sequence[int], axis: int, index: Tensor) -> Tensor:
    """Return the places in a flat tensor whose ``axis`` came first. An index outside the axis stays outside."""
    others = [1 if number == axis else size for number, size in enumerate(sizes)]
    offsets = torch.arange(math.prod(others)).reshape(others)
    if index.numel() == index.shape[axis]:  # A sum is fast only if one operand has the whole shape.
        offsets = offsets.expand([index.shape[axis] if number == axis else -1 for number in range(len(sizes))])
    return torch.add(offsets, index.long(), alpha=math.prod(others)).reshape(-1)


def _gather(x: Tensor, axis: int, index: Tensor, _sparse: bool) -> Tensor:
    places = _flat_places(x.shape, axis % x.dim(), index)
    return x.movedim(axis, 0).reshape(-1).index_select(0, places).reshape(index.shape)


def _scatter_add(x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    places, x = _flat_places(x.shape, axis % x.dim(), index), x.movedim(axis, 0)
    return x.reshape(-1).scatter_add(0, places, source.reshape(-1)).reshape(x.shape).movedim(0, axis).contiguous()


def _index_add(x: Tensor, axis: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    index = index.reshape([-1 if number == axis % x.dim() else 1 for number in range(x.dim())])
    return _scatter_add(x, axis, index, source if alpha == 1 else source * alpha)


def _is_large(node: Any) -> bool:
    return not all(isinstance(size, int) for size in shape(node)) or math.prod(shape(node)) >= _FEWEST_ELEMENTS


def _selects_slowly(match: Match) -> bool:
    operands = [match.node, *match.arguments.values()]
    is_fast = len(operands) == 4 and all(is_tensor(x) and shape(x) == shape(match.node) for x in operands)
    return has_fixed_sizes(match) and _is_large(match.node) and not is_fast


def _spans_the_other_axes(match: Match) -> bool:
    """Only the indexed axis may be dynamic, as the numbers of a graph's nodes and edges are."""
    x, moved = match["self"], match.arguments.get("source", match.arguments.get("src", match.node))
    axis, is_by_element = match["dim"] % len(shape(x)), "source" not in match.arguments
    others = [sizes[:axis] + sizes[axis + 1 :] for sizes in (shape(x), shape(moved))]
    if not all(isinstance(size, int) for size in others[0] + others[1]) or others[0] != others[1] or not others[0]:
        return False
    return _is_large(moved) and (not is_by_element or str(shape(match["index"])) == str(shape(moved)))


_SELECTIONS: dict[Any, Substitute] = {
    **dict.fromkeys((aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf), _where),
    **dict.fromkeys((aten.masked_fill.Scalar, aten.masked_fill.Tensor), lambda x, mask, value: _where(mask, value, x)),
}
_INDEXED: dict[Any, Substitute] = {
    aten.gather.default: _gather,
    aten.scatter_add.default: _scatter_add,
    aten.index_add.default: _index_add,
}
run = make_pass(
    rule(_SELECTIONS, _selects_slowly),
    rule(_INDEXED, _spans_the_other_axes),
    # The guard of NaNs has marked this operator to stay on the CPU, and its parts inherit the mark.
    Rule(
        aten.nan_to_num.default,
        lambda match: trace(match.add, match.constants, _nan_to_num, *match.arguments.values()),
        where=lambda match: match.node.meta["val"].dtype == torch.float32 and _selects_slowly(match),
    ),
)
