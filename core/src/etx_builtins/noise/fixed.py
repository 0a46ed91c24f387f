"""Give a model and its program the same noise, so that they can be compared.

The noise is a strided view of a table, and so depends only on its kind and on each element's position. It does not
depend on the order of the draws, which lowering may change.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from etx._compat import torch_compat
from etx.graph import control_flow
from etx.job.method import Method
from etx_builtins.noise import _compat, distributions

# The step through the table for each axis, from the last. Small steps keep the table small.
_STRIDES = (1, 131, 71, 37, 19, 11, 7, 5)
_KERNELS = {"aten::rand": False, "aten::randn": True}


def draws_noise(method: Method) -> bool:
    return any(node.target in distributions.SOURCES for node in control_flow.all_calls(method.first_graph))


def _view(shape: Sequence[int], is_normal: bool) -> tuple[np.ndarray, list[int]]:
    """Return a table that is long enough for ``shape``, and the strides. A longer table starts with the same values."""
    strides = [_STRIDES[axis % len(_STRIDES)] for axis in range(len(shape))][::-1]
    length = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    generator = np.random.default_rng(0)
    return (generator.standard_normal if is_normal else generator.random)(length, np.float32), strides


def _draw(shape: Sequence[int], is_normal: bool) -> torch.Tensor:
    table, strides = _view(shape, is_normal)
    return torch.from_numpy(table).as_strided(shape, strides).contiguous()


def in_pytorch() -> AbstractContextManager[Any]:
    """Inside this context, PyTorch's random operators use the table, unless they have a generator of their own."""

    def call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator in distributions.OPERATORS and "dropout" not in operator.name():
            declared = torch_compat.schema_of(operator).arguments
            given = {item.name: item.default_value for item in declared} | kwargs
            given |= zip((item.name for item in declared), args, strict=False)
            if given.get("generator") is None:
                return distributions.compute(operator, _draw, given)
        return operator(*args, **kwargs)

    return torch_compat.intercepting_operators(call)


def in_program(buffer: bytes) -> bytes:
    """Return the program with a read of the table in place of each call of a random kernel."""
    if b"aten::rand" not in buffer:
        return buffer
    return _compat.with_strided_reads(
        buffer, {name: functools.partial(_view, is_normal=v) for name, v in _KERNELS.items()}
    )
