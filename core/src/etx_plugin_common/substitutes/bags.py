"""Implement ``embedding_bag`` as an embedding, and a reduction over each bag."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etx.graph import Constants, arguments, constant_value, op_name, shape
from etx_plugin_common.substitutes.scatters import scatter_reduce

_SUM, _MEAN, _MAX = range(3)


def hints(node: Node, constants: Constants) -> dict[str, Any]:
    """Give ``bag_size`` if all bags of a call have one size, as they do for an input of two dimensions."""
    if op_name(node) not in SUBSTITUTES or (given := arguments(node))["include_last_offset"]:
        return {}
    offsets, count = given["offsets"], shape(given["indices"])[0]
    if offsets.target is torch.ops.aten.arange.start_step and offsets.args[0] == 0 and isinstance(offsets.args[2], int):
        if given["indices"].target in (torch.ops.aten.reshape.default, torch.ops.aten.view.default):
            rows = shape(given["indices"].args[0])
            if len(rows) == 2 and str(rows) == str((shape(offsets)[0], offsets.args[2])):
                return {"bag_size": offsets.args[2]}
    if isinstance(count, int) and (values := constant_value(offsets, constants)) is not None and len(values):
        size = count // len(values)
        return {"bag_size": size} if size and values.tolist() == list(range(0, count, size)) else {}
    return {}


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
    bag_size: int | None = None,
    **_: Any,
) -> tuple[Tensor, None, None, None]:
    rows = torch.nn.functional.embedding(indices.long(), weight)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    is_padded = padding_idx is not None
    if bag_size and not is_padded:
        reduce: Any = (torch.sum, torch.mean, torch.amax)[mode]
        return reduce(rows.unflatten(0, (-1, bag_size)), 1), None, None, None
    count, length = offsets.shape[0] - include_last_offset, indices.shape[0]
    starts = torch.zeros(length + 1, dtype=torch.int64).scatter_add(0, offsets.long(), torch.ones_like(offsets).long())
    # Padding, and whatever follows the last bag, goes to one more bag.
    bags = starts.cumsum(0)[:length] - 1
    bags = bags.masked_fill(indices == (padding_idx or 0) % weight.shape[0], count) if is_padded else bags
    empty = rows.new_zeros(count + 1, rows.shape[1])
    found = scatter_reduce(empty, 0, bags[:, None].expand_as(rows), rows, ("sum", "mean", "amax")[mode], False)
    return found[:count], None, None, None


SUBSTITUTES: dict[str, Callable[..., Any]] = dict.fromkeys(
    ("aten.embedding_bag.default", "aten.embedding_bag.padding_idx"), embedding_bag
)
