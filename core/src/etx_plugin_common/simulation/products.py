"""Compute the large matrix products that take most of the time of fitting."""

from __future__ import annotations

import platform

import torch

from etx_plugin_common import _compat

# PyTorch gives float32 products to MKL, which has half of oneDNN's rate on AMD's processors.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
# oneDNN compiles a kernel for each shape, which a smaller product would not repay.
_FEWEST_MULTIPLICATIONS = 2**23


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return ``x @ weight.T + bias`` on the device of ``x``. It is computed on the device of ``weight``."""
    given, bias = x.to(weight.device), None if bias is None else bias.to(weight.device)
    is_large = x.numel() * len(weight) >= _FEWEST_MULTIPLICATIONS and x.dim() > 1
    if _HAS_ONEDNN and is_large and weight.is_cpu and not x.requires_grad:
        return _compat.onednn_linear(given, weight, bias).to(x.device)
    return torch.nn.functional.linear(given, weight, bias).to(x.device)
