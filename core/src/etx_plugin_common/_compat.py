"""This module holds the private names of torch that the shared passes rely on."""

from __future__ import annotations

from typing import Any

import torch

CAST = torch.ops.aten._to_copy.default


def declared_arguments(operator: Any) -> list[torch.Argument]:
    return operator._schema.arguments


def real_fft(x: torch.Tensor) -> torch.Tensor:
    """Return ``torch.fft.rfft(x)``, computed by the one Fourier operator that ExecuTorch has a kernel for."""
    return torch.ops.aten._fft_r2c(x, [x.dim() - 1], 0, True)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Return ``linear(x, weight, bias)``, computed by oneDNN. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")
