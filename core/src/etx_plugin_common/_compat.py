"""This module holds the private names of torch that the shared passes rely on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import _decomp
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
CAST = _aten._to_copy.default
ANTIALIASED = (_aten._upsample_bilinear2d_aa.vec, _aten._upsample_bicubic2d_aa.vec)


def declared_arguments(operator: Any) -> list[torch.Argument]:
    return operator._schema.arguments


def real_fft(x: torch.Tensor) -> torch.Tensor:
    """Return ``torch.fft.rfft(x)``, computed by the one Fourier operator that ExecuTorch has a kernel for."""
    return torch.ops.aten._fft_r2c(x, [x.dim() - 1], 0, True)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Return ``linear(x, weight, bias)``, computed by oneDNN. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")


def schema(operator: Any) -> Any:
    return getattr(operator, "_schema", None)


@functools.cache
def _lowering_decompositions() -> dict[Any, Callable[..., Any]]:
    return _decomp._core_aten_decompositions_post_autograd() | _decomp.get_decompositions([_aten.linalg_vector_norm])


def lowering_decomposition(operator: Any) -> Callable[..., Any] | None:
    """Return the function into which conversion to the Edge dialect expands an operator, if it does."""

    def composite(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # Tracing would otherwise take this for a call of the operator.
            return operator.decompose(*args, **kwargs)

    return _lowering_decompositions().get(operator) or (composite if operator._can_decompose() else None)


def further_decomposition(operator: Any) -> Callable[..., Any] | None:
    """Return PyTorch's decomposition of an operator, among all that it has."""
    return _decomp.decomposition_table.get(operator)


def operators_called(function: Callable[[], object]) -> list[tuple[Any, Any, Any]]:
    """Call ``function`` until it ends or fails, and return each operator that it reached, with its arguments."""
    calls = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            calls.append((func, args, kwargs or {}))
            return func(*args, **(kwargs or {}))

    with contextlib.suppress(Exception), Recording():
        function()
    return calls


def typical_size(size: Any) -> Any:
    """Return a number that a symbolic size or number may have."""
    return size if isinstance(size, int | float) else 3 if size.node.hint is None else size.node.hint
