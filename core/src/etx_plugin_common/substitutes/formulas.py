"""Implement the operators that are a short formula of other operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _is_negative(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # The second test finds -0.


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
    "aten.copysign.Tensor": lambda self, other: torch.where(_is_negative(other), -self.abs(), self.abs()),
    "aten.fmax.default": _without_nan(torch.maximum),
    "aten.fmin.default": _without_nan(torch.minimum),
    "aten.bilinear.default": _bilinear,
}
