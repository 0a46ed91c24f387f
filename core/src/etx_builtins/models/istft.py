"""This module traces ``torch.istft`` with a dynamic ``length``, which PyTorch would fix at the example's."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from etx._compat.patching import Function, patch

# The same arguments as PyTorch's, for the pass that rewrites both.
torch.library.define(
    "etx::istft",
    "(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None, bool center=True, "
    "bool normalized=False, bool? onesided=None, SymInt? length=None, bool return_complex=False) -> Tensor",
)
torch.library.impl("etx::istft", "CPU", torch.istft)


@torch.library.register_fake("etx::istft")
def _shape(z: Tensor, *settings: Any) -> Tensor:
    return z.new_empty((*z.shape[:-2], settings[7]), dtype=z.dtype if settings[8:] == (True,) else z.dtype.to_real())


def _istft(original: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    is_dynamic = any(isinstance(value, torch.SymInt) for value in (*args, *kwargs.values()))
    return (torch.ops.etx.istft if is_dynamic else original)(input, *args, **kwargs)


def for_any_length() -> AbstractContextManager[None]:
    """Have tracing use ``etx::istft`` where ``torch.istft`` gets a dynamic length."""
    return patch(torch, "istft", _istft)
