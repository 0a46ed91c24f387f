"""Raise the floor that keeps a divisor from 0, as in ``x / norm.clamp(min=1e-12)``, to float16's smallest number.

That changes the result only for a divisor that float16 would take for 0.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from etx.graph import Editor, Float16Survey, Match, Rule

aten = torch.ops.aten
_SMALLEST = torch.finfo(torch.float16).smallest_normal


def raise_floors(survey: Float16Survey, editor: Editor) -> None:
    def check(match: Match) -> str | None:
        is_unfit = match["self"] in survey.underflows or match["self"] in survey.unbounded
        return "its divisor may be too small for float16" if is_unfit else None

    Rule([aten.clamp.default, aten.clamp_min.default], _raise_floor, where=_guards_a_divisor, check=check)(editor)


def _only_divides(node: Node) -> bool:
    """Tell whether ``node`` is read only as a divisor. ``expand_as`` reads no values of its second argument."""

    def divides(user: Node) -> bool:
        if user.target in (aten.expand.default, aten.expand_as.default, aten.unsqueeze.default):
            return user.args[0] is not node or _only_divides(user)
        return user.target is aten.div.Tensor and user.args[0] is not node

    return all(map(divides, node.users))


def _guards_a_divisor(match: Match) -> bool:
    return isinstance(match["min"], float) and 0 < match["min"] < _SMALLEST and _only_divides(match.node)


def _raise_floor(match: Match) -> Node:
    return match.add(aten.clamp.default, match["self"], _SMALLEST, match.arguments.get("max"))
