"""Implement the grouped matrix product of a mixture of experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Run each expert as a linear layer on all rows, and keep for each row the result of its own expert.

    A backend can take and quantize such a linear layer.
    """
    rows, result = torch.arange(x.shape[0])[:, None], x.new_zeros(1, 1)
    for expert in reversed(range(weights.shape[0])):
        result = torch.where(rows < ends[expert], torch.nn.functional.linear(x, weights[expert].t()), result)
    return result


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "aten._grouped_mm.default": lambda self, mat2, offs, **_: _grouped(self, mat2, offs),
    "transformers.grouped_mm_fallback.default": lambda input, weight, offs: _grouped(input, weight, offs),
}
