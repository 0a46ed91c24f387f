"""``xnnpack/splits``: a split as slices, which XNNPACK takes. Models split one projection into query, key and value."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch

from etx.graph import Match, Rule, make_pass, shape

aten = torch.ops.aten


def _as_slices(match: Match) -> None:
    ends = [0, *itertools.accumulate(part.shape[match["dim"]] for part in match.node.meta["val"])]
    for user in list(match.node.users):
        index: Any = user.args[1]
        axis = match["dim"] % len(shape(user))
        match.editor.replace(user, match.add(aten.slice.Tensor, match["self"], axis, *ends[index : index + 2]))


def _is_static(match: Match) -> bool:
    parts, users = match.node.meta["val"], list[Any](match.node.users)
    is_known = all(isinstance(part.shape[match["dim"]], int) and part.dtype == torch.float32 for part in parts)
    return is_known and all(user.target is operator.getitem and user.args[1] >= 0 for user in users)


run = make_pass(
    Rule([aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default], _as_slices, where=_is_static)
)
