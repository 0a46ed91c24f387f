"""``xnnpack/layer-norm``: layer norm, RMS norm and a mean over the last axis, in operators that XNNPACK runs.

Left to a portable kernel, each cuts the partition in two and runs on one thread. The mean is a linear with one
output, which is three times as fast as XNNPACK's pooling. The pass runs after quantization, so that stays float.

A constant row must give exactly 0, since the least error is divided by the root of epsilon. A weight of 1/width is
rounded, so a plain mean divides its sum, and a layer norm first takes each row's first value off it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Editor,
    Match,
    Rule,
    arguments,
    make_pass,
    shape,
)

aten = torch.ops.aten


@make_pass
def run(editor: Editor) -> None:
    @functools.cache
    def row(first: float, rest: float, *sizes: int) -> Node:
        values = torch.full(sizes, rest)
        values.view(-1)[0] = first
        return editor.constants.add("mean", values, is_weight=False)

    def rewrite(match: Match) -> Node:
        if match.node.target is not aten.mean.dim:
            return _norm(match.add, match.arguments, row, centred=match.node.target is aten.layer_norm.default)
        width = shape(match["self"])[-1]
        total = match.add(aten.linear.default, match["self"], row(1.0, 1.0, 1, width))
        return match.add(aten.div.Tensor, total, row(float(width), 0.0, 1))

    def mean_square(match: Match) -> Node:
        squares, width = match["self"].args[0], shape(match["self"].args[0])[-1]
        return match.add(aten.linear.default, squares, row(1 / width, 1 / width, 1, width), row(match["other"], 0.0, 1))

    Rule(aten.add.Tensor, mean_square, where=_is_mean_square)(editor)
    Rule([aten.layer_norm.default, aten.rms_norm.default, aten.mean.dim], rewrite, where=_is_norm, check=_check)(editor)


def _is_mean_square(match: Match) -> bool:
    """An RMS norm's, written out, with its epsilon. No difference is taken of it, so its weights may be rounded."""
    mean = match["self"]
    if mean.target is not aten.mean.dim or not isinstance(match["other"], float) or match["alpha"] != 1:
        return False
    inner = Match(mean, arguments(mean), match.editor)
    is_square = inner["self"].target is aten.pow.Tensor_Scalar and inner["self"].args[1] == 2
    feeds_root = all(user.target in (aten.rsqrt.default, aten.sqrt.default) for user in match.node.users)
    return is_square and feeds_root and len(mean.users) == 1 and _is_norm(inner) and not _check(inner)


def _is_norm(match: Match) -> bool:
    """A mean is taken to be part of one if it keeps the last axis that it reduces."""
    if match.node.target is not aten.mean.dim:
        return True
    return match["keepdim"] and list(match["dim"] or ()) in ([-1], [len(shape(match["self"])) - 1])


def _check(match: Match) -> str | None:
    x: Any = match.node.args[0]
    if len(shape(x)) < 2 or len(match.arguments.get("normalized_shape", [0])) != 1:
        return "it is not over the last axis of several"
    if not isinstance(shape(x)[-1], int) or not shape(x)[-1]:
        return "its width is dynamic or 0"
    return None if {x.meta["val"].dtype, match.node.meta["val"].dtype} == {torch.float32} else "it is not in float32"


def _norm(add: Builder, given: Mapping[str, Any], row: Callable[..., Node], centred: bool) -> Node:
    x, width = given["input"], shape(given["input"])[-1]
    eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    average = row(1 / width, 1 / width, 1, width)
    for weights in (row(1.0, 0.0, 1, width), average) if centred else ():
        x = add(aten.sub.Tensor, x, add(aten.linear.default, x, weights))
    variance = add(aten.linear.default, add(aten.pow.Tensor_Scalar, x, 2), average, row(eps, 0.0, 1))
    x = add(aten.mul.Tensor, x, add(aten.rsqrt.default, variance))
    for name, operator in (("weight", aten.mul.Tensor), ("bias", aten.add.Tensor)):
        x = x if given.get(name) is None else add(operator, x, given[name])
    return x
