"""Implement the operators that are a short formula of other operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _is_negative(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # The second test finds -0.


def as_floats(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def _copysign(self: Tensor, other: Any) -> Tensor:
    if not isinstance(other, Tensor):
        return as_floats(self).abs() * math.copysign(1, other)
    size = as_floats(self.to(torch.result_type(self, other))).abs()
    return torch.where(_is_negative(other), -size, size)


def _round(self: Tensor, decimals: int) -> Tensor:
    factor = 10.0 ** abs(decimals)
    return (self * factor).round() / factor if decimals >= 0 else (self / factor).round() * factor


def _exponent(x: Tensor) -> Tensor:
    """Return ``floor(log2(abs(x)))``, in float64. The logarithm of a number just under a power of 2 may round up."""
    size = x.double().abs()
    guess = size.log2().floor()
    return guess - (2.0**guess > size).double()


def _frexp(self: Tensor) -> tuple[Tensor, Tensor]:
    exponent = torch.where((self != 0) & self.isfinite(), _exponent(self) + 1, 0)
    return (self.double() / 2.0**exponent).to(self.dtype), exponent.int()


def _nextafter(self: Tensor, other: Tensor) -> Any:
    if (dtype := torch.result_type(self, other)) == torch.float64:
        return None
    limits, x = torch.finfo(dtype), self.double()
    # Under a power of 2 the steps are half as long. Three quarters of a step round to the next number on both sides.
    step = (2.0 ** _exponent(self)).clamp(limits.tiny, limits.max) * limits.eps
    moved = x.clamp(-limits.max, limits.max) + (other - x).sign() * step * torch.where(x.isinf(), 0, 0.7)
    return torch.where(self == other, other, torch.where(other != other, other, moved.to(dtype)))


def _addbmm(self: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any) -> Tensor:
    return torch.addmm(self, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta=beta, alpha=alpha)


def _hypot(self: Tensor, other: Tensor) -> Tensor:
    larger = torch.maximum(self.abs(), other.abs())
    ratio = torch.minimum(self.abs(), other.abs()) / larger
    return larger * (1 + torch.where(ratio <= 1, ratio, 0).square()).sqrt()


def _without_nan(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda self, other: torch.where(
        self != self, other, torch.where(other != other, self, function(self, other))
    )


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    halves = torch.nn.functional.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (halves * input1[..., None, :]).sum(-1)
    return result if bias is None else result + bias


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "aten.exp2.default": lambda self: 2.0**self,
    "aten.ldexp.Tensor": lambda self, other: self * 2.0**other,
    "aten.hypot.default": _hypot,
    "aten.signbit.default": lambda self: _is_negative(self),
    **dict.fromkeys(("aten.copysign.Tensor", "aten.copysign.Scalar"), _copysign),
    "aten.angle.default": lambda self: None if self.is_complex() else as_floats(self) * 0 + (self < 0) * math.pi,
    "aten.round.decimals": _round,
    "aten.frexp.Tensor": _frexp,
    "aten.nextafter.default": _nextafter,
    "aten.addbmm.default": _addbmm,
    "aten.fmax.default": _without_nan(torch.maximum),
    "aten.fmin.default": _without_nan(torch.minimum),
    "aten.bilinear.default": _bilinear,
}
