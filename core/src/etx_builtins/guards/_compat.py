"""This module holds the private names of torch that the guards rely on."""

from __future__ import annotations

import contextlib
from typing import Any

import torch


def guards(size: torch.SymInt) -> list[Any]:
    """Return what tracing assumed about sizes, as sympy conditions. ExecuTorch checks none of them."""
    environment: Any = size.node.shape_env
    deferred = [item for items in environment.deferred_runtime_asserts.values() for item in items]
    return [environment.replace(guard.expr) for guard in (*environment.guards, *deferred)]


def is_always_true(guard: Any, ranges: dict[Any, tuple[int, int]]) -> bool:
    """Return whether interval arithmetic proves the guard, with each symbol anywhere in its range."""
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    with contextlib.suppress(KeyError, NotImplementedError):  # A function for which torch has no bounds.
        return bool(bound_sympy(guard, {symbol: ValueRanges(*ends) for symbol, ends in ranges.items()}).lower)
    return False


def buffer_slots(module: torch.nn.Module) -> dict[str, bool]:
    """Return each of the module's own buffers, with whether it holds a tensor. ``named_buffers`` omits empty ones."""
    return {name: value is not None for name, value in module._buffers.items()}
