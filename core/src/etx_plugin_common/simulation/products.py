"""Compute the large matrix products that take most of the time of fitting."""

from __future__ import annotations

import torch

from etx_plugin_common import _compat

# PyTorch gives float32 products to MKL, which leaves AVX-512 unused on AMD's processors. With AVX2, MKL is the faster.
_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN compiles a kernel for each shape, which a smaller product would not repay.
_FEWEST_MULTIPLICATIONS = 2**23
_NARROWEST_SPLIT = 512


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return ``x @ weight.T + bias`` on the device of ``x``. It is computed on the device of ``weight``."""
    given, bias = x.to(weight.device), None if bias is None else bias.to(weight.device)
    is_large = x.numel() * len(weight) >= _FEWEST_MULTIPLICATIONS and x.dim() > 1
    if _PREFERS_ONEDNN and is_large and weight.is_cpu and not x.requires_grad:
        return _compat.onednn_linear(given, weight, bias).to(x.device)
    return torch.nn.functional.linear(given, weight, bias).to(x.device)


def gram(x: torch.Tensor) -> torch.Tensor:
    """Return ``x @ x.T``. It is symmetric, so the blocks above its diagonal are copied from those below."""
    if len(x) < _NARROWEST_SPLIT:
        return linear(x, x)
    first, second = x.chunk(2)
    below = linear(second, first)
    return torch.cat([torch.cat([gram(first), below.T], 1), torch.cat([below, gram(second)], 1)])
