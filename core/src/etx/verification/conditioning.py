"""Run a model with different rounding, to learn which of its results no implementation can be expected to match."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from etx._compat import torch_compat
from etx.graph import programs
from etx.graph.nodes import target_name
from etx.job.method import Function

# These operators do not define which of several equal values they pick.
_BREAK_TIES = {"topk", "sort", "argsort", "kthvalue", "median", "mode", "argmax", "argmin", "max", "min"}
# The size of the perturbation, in units in the last place (ULPs).
_PERTURBATION_ULPS = 8
_DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"


@contextlib.contextmanager
def other_rounding(trial: int, least: float = 0.0) -> Iterator[None]:
    """Perturb each operator's float inputs by a few ULPs, or by the fraction ``least`` and half an int8 step.

    An odd trial reverses the signs of the trial before it, so one of the two crosses any nearby threshold. Without
    ``least``, a value with a short mantissa is left unchanged, because it was most likely computed exactly.
    """
    generator = torch.Generator().manual_seed(trial // 2)
    sign = -1 if trial % 2 else 1

    def shares_like(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x).uniform_(-1, 1, generator=generator) * sign

    def perturb(x: torch.Tensor, breaks_ties: bool) -> torch.Tensor:
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or not x.is_floating_point() or x.element_size() == 1:
            return x
        limits = torch.finfo(x.dtype)
        shares = shares_like(x)
        result = x + x * shares * max(least, limits.eps * (_PERTURBATION_ULPS if x.element_size() > 2 else 1))
        if breaks_ties:
            return result.where(result.isfinite(), x) + shares * limits.tiny
        is_exact = x.frexp().mantissa.mul(2**12).frac() == 0 if not least and x.element_size() > 2 else False
        # Most kernels flush subnormal values to zero.
        return result.where(result.isfinite() & ~torch.as_tensor(is_exact), x).masked_fill_(x.abs() < limits.tiny, 0)

    def call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _allows_new_inputs(operator):
            ties = torch_compat.schema_of(operator).name.removeprefix("aten::") in _BREAK_TIES
            args = torch_compat.map_tensors(lambda x: perturb(x, ties), args)
        result = operator(*args, **kwargs)
        if least and target_name(operator) == _DEQUANTIZE:
            scale, _, low, high = args[1:5]
            # 16-bit values get half an int8 step too, because their lookup tables interpolate over that width.
            result += shares_like(result) * (scale * (high - low) / 256 / 2 if high - low < 2**16 else 0)
        return result

    with torch_compat.intercepting_operators(call):
        yield


def with_other_weights(program: ExportedProgram, trial: int) -> Function:
    """Return the graph with its per-channel 4-bit weights moved by up to half a step, as fitting may move them."""
    generator = torch.Generator().manual_seed(trial // 2)

    def call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if "dequantize_per_channel" in target_name(operator) and args[4:6] == (-8, 7):
            steps = operator(args[0] + 1, *args[1:], **kwargs) - result
            result += steps * torch.empty_like(result).uniform_(-0.5, 0.5, generator=generator) * (-1) ** trial
        return result

    with torch_compat.intercepting_operators(call):
        return programs.eager(program)  # This dequantizes the weights.


@contextlib.contextmanager
def float64_arithmetic() -> Iterator[None]:
    """Run each operator in float64. This reveals results of PyTorch's kernels that are only rounding error."""

    def call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        types: set[torch.dtype] = set()

        def widen(x: torch.Tensor) -> torch.Tensor:
            types.add(dtype := torch.result_type(x, 1.0) if operator is torch.ops.aten.sinc.default else x.dtype)
            return x.double() if dtype == torch.float32 else x  # The sinc of an integer is only rounding error.

        if _allows_new_inputs(operator) and operator.namespace == "aten" and "dtype" not in kwargs:
            wide = torch_compat.map_tensors(widen, (args, kwargs))
            if torch.float32 in types and torch.float64 not in types:
                with contextlib.suppress(RuntimeError):  # The operator has no float64 kernel.
                    result = operator(*wide[0], **wide[1])
                    return torch_compat.map_tensors(lambda x: x.float() if x.dtype == torch.float64 else x, result)
        return operator(*args, **kwargs)

    with torch_compat.intercepting_operators(call):
        yield


def _allows_new_inputs(operator: Any) -> bool:
    """Tell whether an operator's inputs may be replaced. A view or an in-place operator needs the original tensor."""
    schema = torch_compat.schema_of(operator)
    return not schema.is_mutable and not any(result.alias_info for result in schema.returns)
