"""Implement special functions, each as its known growth times a polynomial.

The polynomials are fitted to PyTorch's float64 functions when this module is imported, to float32's precision.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, special

from etx_plugin_common.substitutes.formulas import as_floats

Function = Callable[[Tensor], Tensor]


def _fit(function: Function, degree: int, low: float = 0.0, high: float = 1.0) -> Function:
    """Return a polynomial that equals ``function`` at the Chebyshev points between ``low`` and ``high``."""
    series = np.polynomial.Chebyshev.interpolate(lambda t: function(torch.from_numpy(t)).numpy(), degree, [low, high])
    *others, highest = np.polynomial.chebyshev.cheb2poly(series.coef).tolist()

    def evaluate(t: Tensor) -> Tensor:
        u = t * (2 / (high - low)) - (high + low) / (high - low)
        return functools.reduce(lambda total, term: total * u + term, reversed(others), highest)

    return evaluate


def _over_all_positive(function: Function, degree: int, middle: float) -> Function:
    """Fit a function that has a limit at infinity, as a polynomial of ``middle / (middle + x)``."""
    polynomial = _fit(lambda t: function(middle / t - middle), degree)
    return lambda x: polynomial(middle / (x + middle))


def _lgamma_growth(x: Tensor) -> Tensor:
    return (x + 0.5) * (x + 1).log() - x - x.log()


def _quantile_over_distance(w: Tensor) -> Tensor:
    """Return ``erfinv(y) / y``, where ``w`` is ``-log(1 - y²)``."""
    y = (-(-w).expm1()).sqrt()
    return -special.ndtri((-w).exp() / (2 + 2 * y)) / y / math.sqrt(2)


_ERFCX = _over_all_positive(lambda x: special.erfcx(x) * (x + 2), 11, 2)
_I0E = _over_all_positive(lambda x: special.i0e(x) * (x + 1).sqrt(), 18, 4)
_I1E = _over_all_positive(lambda x: special.i1e(x) * (x + 1) ** 1.5 / x, 18, 4)
_LGAMMA = _over_all_positive(lambda x: x.lgamma() - _lgamma_growth(x), 7, 1)
_DIGAMMA = _over_all_positive(lambda x: x.digamma() + 1 / x - (x + 1).log(), 7, 1)
# The smallest float32 probability has a w of 102.
_ERFINV = _fit(lambda t: _quantile_over_distance(t**-2 - 2) * t, 16, 105**-0.5, 2**-0.5)


def _erfcx(x: Tensor) -> Tensor:
    positive = _ERFCX(x.abs()) / (x.abs() + 2)
    return torch.where(x < 0, 2 * (x * x).exp() - positive, positive)


def _erfc(x: Tensor) -> Tensor:
    positive = (-x * x).exp() * _ERFCX(x.abs()) / (x.abs() + 2)
    return torch.where(x < 0, 2 - positive, positive)


def _erfinv_from(y: Tensor, remainder: Tensor) -> Tensor:
    """Return ``erfinv(y)``. ``remainder`` is ``1 - y²``, which the caller may know more precisely."""
    # A backend's root of an infinity may be NaN. So at ±1 the root stays finite, and the last factor is infinite.
    finite = (logarithm := remainder.log()).clamp(min=-104)
    root = (2 - finite).sqrt()
    return _ERFINV(1 / root) * root * y * (finite - logarithm + 1)


def _to_nearest_integer(x: Tensor) -> Tensor:
    return (x - x.round()) * math.pi


def _lgamma(x: Tensor) -> Tensor:
    size = x.abs()
    positive = torch.where((size == 1) | (size == 2), 0, _lgamma_growth(size) + _LGAMMA(size))
    reflected = math.log(math.pi) - (size * _to_nearest_integer(x).sin().abs()).log() - positive
    return torch.where(x > 0, positive, torch.where(x == x.floor(), math.inf, reflected))


def _digamma(x: Tensor) -> Tensor:
    size = x.abs()
    of_next = (size + 1).log() + _DIGAMMA(size)
    reflected = torch.where(x == x.floor(), math.nan, of_next - math.pi / _to_nearest_integer(x).tan())
    return torch.where(x < 0, reflected, of_next - 1 / x)


def _i0e(x: Tensor) -> Tensor:
    return _I0E(x.abs()) / (x.abs() + 1).sqrt()


def _i1e(x: Tensor) -> Tensor:
    return _I1E(x.abs()) * (x / (x.abs() + 1)) / (x.abs() + 1).sqrt()


def _of_floats(function: Function) -> Callable[..., Tensor]:
    return lambda self: function(as_floats(self))


_FUNCTIONS: dict[str, Function] = {
    **{"erfc": _erfc, "special_erfcx": _erfcx, "lgamma": _lgamma, "digamma": _digamma},
    **{"special_i0e": _i0e, "special_i1e": _i1e},
    "i0": lambda x: _i0e(x) * x.abs().exp(),
    "special_i1": lambda x: _i1e(x) * x.abs().exp(),
    "erfinv": lambda y: _erfinv_from(y, (1 - y) * (1 + y)),
    "special_ndtri": lambda p: _erfinv_from(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2),
}
SUBSTITUTES: dict[str, Callable[..., Any]] = {f"aten.{name}.default": _of_floats(f) for name, f in _FUNCTIONS.items()}
