"""Quantize and dequantize a large weight a few rows at a time.

PyTorch's operators work in 64 bits, and need five times the memory of the float32 weight. For an output layer, that
would be the peak memory of the whole export.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_OPERATORS = ("quantized_decomposed::quantize_per_channel", "quantized_decomposed::dequantize_per_channel")
_MAX_ELEMENTS = 100_000


class InSlices(TorchFunctionMode):
    """In this mode, per-channel conversions give the same values, and need little more memory than their result."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_large_conversion(function, args):
            return function(*args, **kwargs)
        weight, result = args[0], None
        count = max(1, _MAX_ELEMENTS * len(weight) // weight.numel())
        for start in range(0, len(weight), count):
            rows = slice(start, start + count)
            part = function(*(None if item is None else item[rows] for item in args[:3]), *args[3:], **kwargs)
            result = part.new_empty(weight.shape) if result is None else result
            result[rows] = part
        return result


def _is_large_conversion(function: Any, args: Any) -> bool:
    if not hasattr(function, "overloadpacket") or function.name() not in _OPERATORS:
        return False
    weight, along_rows = args[0], args[3:4] == (0,)
    is_real = type(weight) in (torch.Tensor, torch.nn.Parameter)
    return along_rows and is_real and weight.numel() > _MAX_ELEMENTS and weight.is_contiguous()
