"""Compute ``linspace`` in integers as PyTorch does. Its decomposition rounds in float32, and then truncates."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from etx.graph.nodes import arguments, is_integer
from etx.spec.extensions import CaptureRewrite


def _linspace(start: Any, end: Any, steps: int, dtype: torch.dtype, **_: Any) -> Tensor:
    first, last = ((x if torch.is_tensor(x) else torch.full((), x)).to(dtype).double() for x in (start, end))
    places, step = torch.arange(steps), (last - first) / max(steps - 1, 1)
    return torch.where(
        places < max(steps // 2, 1), first + step * places.double(), last - step * (steps - 1 - places).double()
    ).to(dtype)


REWRITE = CaptureRewrite(
    [f"aten.linspace.{overload}" for overload in ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")],
    lambda call: call.trace(_linspace, **arguments(call.node)),
    where=is_integer,
)
