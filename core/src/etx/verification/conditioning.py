"""Run a model with other rounding, to learn which of its results no implementation could be expected to repeat."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from etx._compat import torch_compat
from etx.graph.nodes import target_name

# Which of equal values these pick is not laid down.
_BREAK_TIES = {"topk", "sort", "argsort", "kthvalue", "median", "mode", "argmax", "argmin", "max", "min"}
# In units of the type's last place.
_ROUNDING = 8
_DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"


@contextlib.contextmanager
def other_rounding(trial: int, least: float = 0.0) -> Iterator[None]:
    """Each operator gets its floats off by a few last places, or by the share ``least`` and half an int8 step.

    Odd trials err the other way from the one before, so one of each two crosses any step that is near. Without
    ``least``, a value with a short mantissa is left as it is: it was most likely computed without any rounding.
    """
    generator = torch.Generator().manual_seed(trial // 2)
    sign = -1 if trial % 2 else 1

    def shares_like(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x).uniform_(-1, 1, generator=generator) * sign

    def moved(x: torch.Tensor, breaks_ties: bool) -> torch.Tensor:
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or not x.is_floating_point() or x.element_size() == 1:
            return x
        limits = torch.finfo(x.dtype)
        shares = shares_like(x)
        result = x + x * shares * max(least, limits.eps * (_ROUNDING if x.element_size() > 2 else 1))
        if breaks_ties:
            return result.where(result.isfinite(), x) + shares * limits.tiny
        is_exact = x.frexp().mantissa.mul(2**12).frac() == 0 if not least and x.element_size() > 2 else False
        # Most kernels flush what is under the normal range.
        return result.where(result.isfinite() & ~torch.as_tensor(is_exact), x).masked_fill_(x.abs() < limits.tiny, 0)

    def call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _computes(operator):
            ties = torch_compat.schema_of(operator).name.removeprefix("aten::") in _BREAK_TIES
            args = torch_compat.map_tensors(lambda x: moved(x, ties), args)
        result = operator(*args, **kwargs)
        if least and target_name(operator) == _DEQUANTIZE:
            scale, _, low, high = args[1:5]
            # Also for 16 bits, whose tables interpolate over so wide a stretch.
            result += shares_like(result) * (scale * (high - low) / 256 / 2 if high - low < 2**16 else 0)
        return result

    with torch_compat.intercepting_operators(call):
        yield


@contextlib.contextmanager
def wider_arithmetic() -> Iterator[None]:
    """Each operator works in float64. That shows where a kernel of PyTorch's own gives mere rounding, as for 0."""

    def call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        types: set[torch.dtype] = set()

        def widened(x: torch.Tensor) -> torch.Tensor:
            types.add(x.dtype)
            return x.double() if x.dtype == torch.float32 else x

        if _computes(operator) and operator.namespace == "aten" and "dtype" not in kwargs:
            wide = torch_compat.map_tensors(widened, (args, kwargs))
            if torch.float32 in types and torch.float64 not in types:
                with contextlib.suppress(RuntimeError):  # It has no such kernel.
                    result = operator(*wide[0], **wide[1])
                    return torch_compat.map_tensors(lambda x: x.float() if x.dtype == torch.float64 else x, result)
        return operator(*args, **kwargs)

    with torch_compat.intercepting_operators(call):
        yield


def _computes(operator: Any) -> bool:
    """A view and an in-place operator must get the very tensor that they were given."""
    schema = torch_compat.schema_of(operator)
    return not schema.is_mutable and not any(result.alias_info for result in schema.returns)
