"""Run the CPU kernels of a saved program with the equivalent PyTorch operators."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type
from executorch.runtime import Runtime

from etx._compat import torch_compat
from etx.errors import RunError, UnavailableError
from etx.runtime import host

# These are the runtime's own operators, each with the number of arguments that it reads.
_PRIMITIVES: dict[str, tuple[int, Callable[..., Any]]] = {
    "executorch_prim::et_view": (2, torch.reshape),
    "aten::sym_size": (2, torch.Tensor.size),
    "aten::_local_scalar_dense": (1, torch.Tensor.item),
    "executorch_prim::neg": (1, operator.neg),
    "executorch_prim::sym_float": (1, float),
    "executorch_prim::sym_int": (1, int),
    "executorch_prim::sym_not": (1, operator.not_),
    "executorch_prim::sym_ite": (3, lambda is_first, first, second: first if is_first else second),
    "executorch_prim::ceil": (1, math.ceil),
    "executorch_prim::trunc": (1, math.trunc),
    "executorch_prim::round": (1, round),
    "aten::sym_numel": (1, torch.numel),
    "executorch_prim::sym_max": (2, max),
    "executorch_prim::sym_min": (2, min),
    **{
        f"executorch_prim::{name}": (2, getattr(operator, name))
        for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "eq", "gt", "lt", "ge", "le")
    },
}


@dataclass(frozen=True)
class Kernel:
    """A simulated kernel. It reads the first ``inputs`` values of an instruction, and its results go to the rest.

    If it works ``in_place``, its results go to the first values instead.
    """

    inputs: int
    run: Callable[[list[Any]], Sequence[Any]]
    in_place: bool = False


def _append_row(values: list[Any]) -> list[torch.Tensor]:
    """A loop stacks the results of its steps with this kernel, which cannot change a row's shape."""
    stack, row, index = values
    if stack.shape[1:] != row.shape:
        raise RunError(f"A loop's step gave the shape {list(row.shape)}, and must give {list(stack.shape[1:])}.")
    return [torch.cat([stack[:index], row[None]])]


def find(operators: Sequence[tuple[str, str]]) -> list[Kernel]:
    torch_compat.define_quantized_operators()
    if any(name.startswith("llama::") for name, _ in operators):
        host.load_llm_kernels()  # They are operators of PyTorch too.
    names = [f"{name}.{overload}".rstrip(".") for name, overload in operators]
    registered = Runtime.get().operator_registry.operator_names
    # PyTorch could run these, and the device could not.
    if missing := [name for name in names if name.startswith("aten::") and name not in registered]:
        raise RunError(
            f"ExecuTorch has no kernel for {', '.join(missing)}.", "Use other operators there.", code="no-kernel"
        )
    return [_kernel(*operator) for operator in operators]


def _kernel(name: str, overload: str) -> Kernel:
    if name == "executorch_prim::et_copy_index":
        return Kernel(3, _append_row, in_place=True)
    if name in _PRIMITIVES:
        count, function = _PRIMITIVES[name]
        return Kernel(count, lambda values: [function(*values)])
    namespace, _, short = name.partition("::")
    found = torch_compat.functional_variant(namespace, short, overload)
    if found is None and short in ("quantize_per_tensor", "dequantize_per_tensor"):
        # This is a vendor's own kernel for the standard conversion.
        convert = getattr(torch.ops.quantized_decomposed, short)
        return Kernel(6, lambda values: [convert(*values[:5], get_scalar_type(ScalarType(values[5])))])
    if found is None:
        raise UnavailableError(
            f"The kernel {name} cannot be simulated here.", "Check the program on the device.", code="no-runner"
        )
    target, arguments, has_several_results = found

    def run(values: list[Any]) -> Sequence[Any]:
        given = {argument.name: _convert(value, argument) for argument, value in zip(arguments, values, strict=True)}
        positional = [given.pop(argument.name) for argument in arguments if not argument.kwarg_only]
        result = target(*positional, **given)
        return result if has_several_results else [result]

    return Kernel(len(arguments), run)


def _convert(value: Any, argument: Any) -> Any:
    kind = str(argument.real_type)
    if value is not None and "ScalarType" in kind:
        return get_scalar_type(ScalarType(value))
    if any(placement in kind for placement in ("MemoryFormat", "Layout", "Device")):
        return argument.default_value
    return value
