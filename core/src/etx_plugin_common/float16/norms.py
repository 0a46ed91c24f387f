"""Rewrite sums of squares and their epsilons, since a square overflows from 256 on and vanishes under 0.008."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import Match, Rule, arguments, is_float, packet_name, shape, trace

aten = torch.ops.aten
_SMALLEST = torch.finfo(torch.float16).smallest_normal
_LARGEST_FLOOR = 1e-12


def _given(node: Any, *targets: Any) -> dict[str, Any] | None:
    return arguments(node) if isinstance(node, Node) and node.target in targets else None


def _power(node: Any) -> tuple[Any, Any]:
    """Return the base and the exponent of ``node``, however the power is written."""
    if given := _given(node, aten.pow.Tensor_Scalar):
        return given["self"], given["exponent"]
    if (given := _given(node, aten.mul.Tensor)) and given["self"] is given["other"]:
        return given["self"], 2
    exponents = {aten.square.default: 2, aten.sqrt.default: 0.5, aten.rsqrt.default: -0.5}
    return (node.args[0], exponents[node.target]) if _given(node, *exponents) else (None, None)


def _rms_norm(match: Match) -> tuple[Node, int, float] | None:
    """Return the input, the axis and the epsilon if the node is ``x / sqrt(mean(x ** 2) + epsilon)``."""
    operands, is_division = (match["self"], match["other"]), match.node.target is aten.div.Tensor
    for x, factor in [operands] if is_division else [operands, operands[::-1]]:
        total, exponent = _power(factor)
        added = _given(total, aten.add.Tensor) if exponent == (0.5 if is_division else -0.5) else None
        mean = _given(added["self"], aten.mean.dim) if added and added["alpha"] == 1 else None
        if not (added and mean and mean["keepdim"] and len(mean["dim"] or ()) == 1 and not mean["dtype"]):
            continue
        epsilon = match.constants.get(added["other"], added["other"])
        is_number = isinstance(epsilon, float) or (isinstance(epsilon, torch.Tensor) and epsilon.numel() == 1)
        if is_number and is_float32(x) and _is_square_of(mean["self"], x) and shape(x):
            axis = mean["dim"][0] % len(shape(x))
            return (x, axis, float(epsilon)) if isinstance(shape(x)[axis], int) else None
    return None


def _is_square_of(square: Node, x: Any) -> bool:
    """A model may cast ``x`` to the type that it has, or take the mean off it twice."""
    base, exponent = _power(square)
    if exponent != 2:
        return False
    base, x = (item.args[0] if packet_name(item) == "to" and is_float32(item.args[0]) else item for item in (base, x))
    return base is x or (base.target is x.target is aten.sub.Tensor and (base.args, base.kwargs) == (x.args, x.kwargs))


def is_float32(node: Any) -> bool:
    return is_float(node) and node.meta["val"].dtype == torch.float32


def _unit_vector(match: Match) -> tuple[Node, int, float] | None:
    """Return the input, the axis and the floor if the node is what ``functional.normalize`` writes."""
    x, divisor = match["self"], match["other"]
    divisor = divisor.args[0] if _given(divisor, aten.expand_as.default, aten.expand.default) else divisor
    clamp = _given(divisor, aten.clamp_min.default, aten.clamp.default)
    length = _given(clamp["self"], aten.linalg_vector_norm.default) if clamp else None
    if not (clamp and length and length["self"] is x and is_float32(x) and clamp.get("max") is None):
        return None
    # The floor becomes an epsilon, which gives the same result unless the length is near it.
    is_tiny = isinstance(clamp["min"], float) and 0 < clamp["min"] <= _LARGEST_FLOOR
    if not (is_tiny and length["ord"] == 2 and length["keepdim"] and len(length["dim"] or ()) == 1 and shape(x)):
        return None
    axis = length["dim"][0] % len(shape(x))
    return (x, axis, clamp["min"]) if isinstance(shape(x)[axis], int) else None


def _unit_vector_as_one_operator(match: Match) -> Node:
    x, axis, floor = _unit_vector(match)  # type: ignore[misc]
    return _add_rms_norm(match, x, axis, floor**2 / shape(x)[axis], shape(x)[axis] ** -0.5)


def _as_one_operator(match: Match) -> Node:
    return _add_rms_norm(match, *_rms_norm(match))  # type: ignore[misc]


def _add_rms_norm(match: Match, x: Node, axis: int, epsilon: float, factor: float = 1.0) -> Node:
    add, is_last = match.add, axis == len(shape(x)) - 1
    weight = match.constants.add("ones", torch.full([shape(x)[axis]], factor), is_weight=False)
    moved = x if is_last else add(aten.transpose.int, x, axis, -1)
    result = add(aten.rms_norm.default, moved, [shape(x)[axis]], weight, epsilon)
    return result if is_last else add(aten.transpose.int, result, axis, -1)


def _scaled_length(x: torch.Tensor, axes: list[int], keepdim: bool) -> torch.Tensor:
    """Each vector is divided by its largest magnitude, so that the squares lie between 0 and 1."""
    largest = x.abs().amax(axes, keepdim=True).clamp(min=_SMALLEST)
    scaled = x / largest
    length = (scaled * scaled).sum(axes, keepdim=True).sqrt() * largest
    return length if keepdim else length.squeeze(axes)


def _is_length(match: Match) -> bool:
    return match["ord"] == 2 and match["dtype"] is None and is_float32(match["self"]) and bool(shape(match["self"]))


def _length(match: Match) -> Node:
    axes = list(match["dim"] or range(len(shape(match["self"]))))
    return trace(match.add, match.constants, _scaled_length, match["self"], axes, match["keepdim"])


UNIT_VECTOR_AS_RMS_NORM = Rule(aten.div.Tensor, _unit_vector_as_one_operator, where=_unit_vector)
AS_RMS_NORM = Rule([aten.mul.Tensor, aten.div.Tensor], _as_one_operator, where=_rms_norm)
RULES = [AS_RMS_NORM, Rule(aten.linalg_vector_norm.default, _length, where=_is_length)]
