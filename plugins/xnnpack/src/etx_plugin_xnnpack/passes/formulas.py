"""``xnnpack/formulas``: pointwise functions that XNNPACK lacks, as formulas of those that it has.

XNNPACK can neither compare nor select. So a formula is one expression for all inputs, and its sign comes from a clamp.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from etx.graph import Match, constant_value, is_float, is_pointwise, is_tensor, make_pass, packet_name, reached, shape
from etx_plugin_xnnpack.substituting import Substitute, rule

aten = torch.ops.aten
_ONE, _HUGE, _TINY, _WHOLE = torch.ones(()), 2.0**126, 2.0**-126, 2.0**23
_STEPS = ("floor", "ceil", "round", "trunc", "floor_divide", "sign")
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum", "linear")
_BETWEEN = ("add", "mul", "tanh", "reshape", "permute", "transpose", "to", "clone", "squeeze", "unsqueeze")


def _odd_polynomial(
    function: Callable[[np.ndarray], np.ndarray], end: float, terms: int, weight: Any = 1
) -> list[float]:
    """Return the coefficients of x, x³ and so on that come nearest to an odd function, from 0 to ``end``."""
    x = np.sin(np.linspace(0.001, 1, 200) * np.pi / 2) * end
    return np.polynomial.polynomial.polyfit(
        x * x, function(x) / x, terms - 1, w=weight(x) if callable(weight) else None
    ).tolist()


def _evaluate(coefficients: Sequence[float], x: Tensor) -> Tensor:
    square = x * x
    total = square * coefficients[-1]
    for term in coefficients[-2:0:-1]:
        total = (total + term) * square
    return (total + coefficients[0]) * x


_erfc = np.vectorize(math.erfc)
# The tangent is flat where erf is, so there the polynomial need not be near.
_ERF = _odd_polynomial(lambda x: np.log(2 / _erfc(x) - 1) / 2, 4, 7, lambda x: _erfc(x) * (1 + x) + 1e-6)
_TWICE_ATAN = _odd_polynomial(lambda x: 2 * np.arctan(x), 1, 9)
_TWICE_ATANH = _odd_polynomial(lambda x: 2 * np.arctanh(x), 1 / 3, 4)


def _reciprocal(x: Tensor) -> Tensor:
    return torch.div(_ONE, x)


def _sign(x: Tensor) -> Tensor:
    return (x * _HUGE * _HUGE).clamp(-1, 1)


def _sign_of_zero_too(x: Tensor) -> Tensor:
    return torch.div(_ONE * _HUGE, x.clamp(-1, 1)).clamp(-1, 1)


def _round(x: Tensor) -> Tensor:
    """Round half to even, as a sum does that has no bits left for a fraction. Larger values are whole already."""
    near, shift = x.clamp(-_WHOLE, _WHOLE), (x * 2.0**30).clamp(-_WHOLE, _WHOLE)
    return x + (near + shift - shift - near)


def _small_log1p(x: Tensor) -> Tensor:
    """This holds from -0.5 to 1. Adding 1 would round a small value away, and XNNPACK's logarithm is coarse near 1."""
    return _evaluate(_TWICE_ATANH, x / (x + 2))


def _log1p(x: Tensor) -> Tensor:
    near = x.clamp(-0.5, 1)
    return _small_log1p(near) + ((x + 1) / (near + 1)).log()


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    if threshold < 17 or beta <= 0:  # From 17 on, PyTorch's linear part equals the formula in float32.
        return None
    tail = _small_log1p((x.abs() * -beta).exp())
    return x.relu() + (tail if beta == 1 else tail / beta)


def _mish(x: Tensor) -> Tensor:
    growth = x.clamp(max=20).exp()
    excess = growth * (growth + 2)
    return x * (excess / (excess + 2))


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    if (scale == 1 and input_scale == 1) or input_scale <= 0:
        return None
    # ExecuTorch 1.5.1 delegates no ELU. Unlike the exponential less 1, this keeps the digits of a small value.
    half = (x.clamp(max=0) * (input_scale / 2)).tanh()
    return x.relu() * scale + half / (half - 1) * (-2 * alpha * scale)


def _angle(rise: Tensor, run: Tensor, length: Tensor) -> Tensor:
    """Return the angle of a direction whose ``run`` is not negative, from the tangent of its half."""
    return _evaluate(_TWICE_ATAN, rise / (run + length))


def _atan(x: Tensor) -> Tensor:
    x = x.clamp(-1e18, 1e18)
    return _angle(x, _ONE, (x * x + 1).sqrt())


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = y.abs(), x.abs()
    size = torch.maximum(rise, run).clamp(min=_TINY)
    rise, run, side = rise / size, run / size, _sign_of_zero_too(x)
    acute = _angle(rise, run, (rise * rise + run * run).sqrt().clamp(min=_TINY))
    return (acute * side + (1 - side) * (math.pi / 2)) * _sign_of_zero_too(y)


def _asin(x: Tensor) -> Tensor:
    return _angle(x, ((1 - x) * (x + 1)).sqrt(), _ONE)


def _power(x: Tensor, exponent: Any) -> Any:
    forms: dict[Any, Callable[[], Tensor]] = {
        -2: lambda: _reciprocal(x * x),
        -1: lambda: _reciprocal(x),
        -0.5: x.rsqrt,
        0.5: x.sqrt,
        2: lambda: x**2,
        3: lambda: x * x * x,
        4: lambda: (x**2) ** 2,
    }
    return forms[exponent]() if isinstance(exponent, int | float) and exponent in forms else None


def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    is_nearer_the_end = isinstance(weight, float | int) and weight >= 0.5
    return end - (end - start) * (1 - weight) if is_nearer_the_end else start + (end - start) * weight


def _clamp(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


_EXACT: dict[Any, Substitute] = {
    aten.reciprocal.default: _reciprocal,
    aten.pow.Tensor_Scalar: _power,
    **dict.fromkeys((aten.sign.default, aten.sgn.default), _sign),
    aten.round.default: _round,
    aten.softshrink.default: lambda x, limit: x - x.clamp(-limit, limit),
    aten.clamp.Tensor: _clamp,
    # This is the phase of an oscillator. With another divisor, the quotient would be rounded.
    aten.remainder.Scalar: lambda x, divisor: x - x.floor() if repr(divisor) in ("1", "1.0") else None,
}
_NEAR: dict[Any, Substitute] = {
    **dict.fromkeys((aten.erf.default, aten.special_erf.default), lambda x: _evaluate(_ERF, x.clamp(-4, 4)).tanh()),
    **{aten.atan.default: _atan, aten.atan2.default: _atan2, aten.asin.default: _asin},
    aten.acos.default: lambda x: _atan(((1 - x) / (x + 1)).clamp(max=1e36).sqrt()) * 2,
    aten.atanh.default: lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    aten.log1p.default: _log1p,
    aten.log10.default: lambda x: x.log() * (1 / math.log(10)),
    aten.softplus.default: _softplus,
    aten.log_sigmoid.default: lambda x: -_softplus(-x),
    aten.mish.default: _mish,
    aten.elu.default: _elu,
    aten.selu.default: lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805, 1),
    aten.celu.default: lambda x, alpha: functional.elu(x) if alpha == 1 else _elu(x, alpha, 1, 1 / alpha),
    **dict.fromkeys((aten.lerp.Scalar, aten.lerp.Tensor), _lerp),
}


def _may_be_near(match: Match) -> bool:
    """A last bit matters before a step: ``floor(log10(1000))`` must be 3."""
    after = reached([match.node], lambda node: [user for user in node.users if is_float(node) and _is_local(user)])
    return all(is_float(node) and packet_name(node) not in _STEPS for node in after)


def _is_local(node: Node) -> bool:
    is_of_one = len([source for source in node.all_input_nodes if source.op != "placeholder"]) == 1
    return is_of_one and is_tensor(node) and (is_pointwise(node) or packet_name(node) == "to")


def _fill_by_bounds(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    """Clamp between bounds that meet where the mask is set. Those have only the size of the mask."""
    high = torch.where(mask, value, math.inf)
    is_lowest = isinstance(value, float) and value == -math.inf
    return (
        torch.minimum(x, high)
        if is_lowest
        else torch.maximum(torch.minimum(x, high), torch.where(mask, value, -math.inf))
    )


def _masks_scores(match: Match) -> bool:
    """Bounds would not remove a NaN, which is what some masks are for. So only attention's scores are taken."""
    source, mask = match["self"], match.arguments.get("mask", match.arguments.get("condition"))
    if is_tensor(value := match.arguments.get("value", match.arguments.get("other"))) and shape(value):
        return False
    while packet_name(source) in _BETWEEN or (packet_name(source) == "div" and not is_tensor(source.args[1])):
        source = source.args[0]
    is_small = constant_value(mask, match.constants) is not None or str(shape(mask)) != str(shape(match.node))
    return (
        is_small
        and packet_name(source) in _PRODUCTS
        and all("softmax" in packet_name(user) for user in match.node.users)
    )


_FILLS: dict[Any, Substitute] = {
    **dict.fromkeys((aten.masked_fill.Scalar, aten.masked_fill.Tensor), _fill_by_bounds),
    **dict.fromkeys((aten.where.self, aten.where.ScalarOther), lambda keep, x, value: _fill_by_bounds(x, ~keep, value)),
}
run = make_pass(
    rule(_EXACT, lambda match: repr(match.arguments.get("exponent")) != "2"),
    rule(_NEAR, _may_be_near),
    rule(_FILLS, _masks_scores),
)
