"""``samsung/plain-arguments``: the same operator, with its arguments in the form that ENN's builders read."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import torch

from etx.graph import Match, Rule, make_pass, shape

aten = torch.ops.aten
_POOLS = [aten.max_pool2d.default, aten.avg_pool2d.default]


def _set(match: Match, **changes: Any) -> None:
    """Builders read arguments only by position."""
    names = list(match.arguments)
    count = max(len(match.node.args), *(names.index(name) + 1 for name in [*changes, *match.node.kwargs]))
    values = {**match.arguments, **changes}
    match.node.args, match.node.kwargs = tuple(values[name] for name in names[:count]), {}


def _give_size(match: Match) -> None:
    _set(match, output_size=list(shape(match.node)[2:]), scale_factors=None)


def _check_factors(match: Match) -> str | None:
    """PyTorch samples by the factor if it has one, and otherwise by the ratio of the sizes."""
    axes = zip(shape(match["input"])[2:], shape(match.node)[2:], match["scale_factors"], strict=True)
    if all(isinstance(old, int) and Fraction(factor) * old == new for old, new, factor in axes):
        return None
    return "the scaled size is not a fixed whole number"


def _has_idle_ceil_mode(match: Match) -> bool:
    """If rounding up adds no window, the windows are the same."""
    if not match["ceil_mode"] or not all(isinstance(size, int) for size in shape(match.node)):
        return False

    def pair(values: Any) -> list[int]:
        return [values[0], values[-1]] if isinstance(values, list | tuple) else [values, values]

    strides, dilations = pair(match["stride"] or match["kernel_size"]), pair(match.arguments.get("dilation", 1))
    axes = zip(shape(match["self"])[-2:], pair(match["kernel_size"]), pair(match["padding"]), dilations, strict=True)
    spans = [size + 2 * padding - dilation * (kernel - 1) - 1 for size, kernel, padding, dilation in axes]
    return [span // stride + 1 for span, stride in zip(spans, strides, strict=True)] == list(shape(match.node)[-2:])


run = make_pass(
    Rule(
        [aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec],
        _give_size,
        where=lambda match: match["scale_factors"],
        check=_check_factors,
    ),
    Rule(
        _POOLS,
        lambda match: _set(match, stride=match["kernel_size"]),
        where=lambda match: len(match.node.args) > 2 and not match["stride"],
    ),
    Rule(_POOLS, lambda match: _set(match, ceil_mode=False), where=_has_idle_ceil_mode),
    Rule(
        aten.permute.default,
        lambda match: _set(match, dims=[axis % len(match["dims"]) for axis in match["dims"]]),
        where=lambda match: min(match["dims"], default=0) < 0,
    ),
    functional=False,
)
