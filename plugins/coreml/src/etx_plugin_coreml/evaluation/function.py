"""Evaluate a MIL function operator by operator, and round each result to its declared type.

A float16 tensor is held in float32. So an operator computes in float32 inside, and its result is then rounded, or
overflows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import etx
from etx_plugin_coreml import _compat
from etx_plugin_coreml._compat import Var, types
from etx_plugin_coreml.evaluation import operators

# These only move or choose values, so float16 results need no rounding.
_EXACT = {
    *("reshape", "transpose", "squeeze", "expand_dims", "slice_by_index", "slice_by_size", "concat", "split", "stack"),
    *("tile", "gather", "identity", "select", "relu", "max_pool", "maximum", "minimum", "read_state"),
}
_STATE = ("read_state", "coreml_update_state")


@dataclass
class _Step:
    operation: Any
    compute: Callable[..., Any]
    # No later step reads these.
    done: list[Var] = field(default_factory=list)


class Evaluator:
    """A loaded function. It keeps its state from call to call, and that starts as zeros, as it does in Core ML."""

    def __init__(self, function: _compat.Function) -> None:
        operations = [item for item in function.operations if not item.op_type.startswith("const")]
        if missing := sorted({item.op_type for item in operations} - {*operators.KNOWN, *_STATE}):
            raise etx.UnavailableError(
                f"etx cannot evaluate Core ML's {', '.join(missing)}.",
                "Verify the program on a Mac.",
                code="no-runner",
            )
        self._function = function
        self._steps = [_Step(item, self._computation(item)) for item in operations]
        last_readers = {var: step for step in self._steps for var in _sources(step.operation)}
        for var in last_readers.keys() - set(function.outputs):
            last_readers[var].done.append(var)
        stored = (var for var in (*last_readers, *function.outputs) if var.op and var.op.op_type.startswith("const"))
        self._constants = {var: _constant(var) for var in stored}
        states = (var for var in function.inputs.values() if types.is_state(var.sym_type))
        self._constants |= {var: np.zeros(var.shape, np.float32) for var in states}

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the outputs by name."""
        values = dict(self._constants)
        for name, array in inputs.items():
            values[self._function.inputs[name]] = _as_declared(array, self._function.inputs[name])
        with np.errstate(all="ignore"), torch.no_grad():
            for step in self._steps:
                operation, read = step.operation, values.__getitem__
                given = {
                    name: list(map(read, source)) if isinstance(source, list | tuple) else read(source)
                    for name, source in operation.inputs.items()
                }
                results = step.compute(**given)
                results = results if isinstance(results, tuple | list) else [results]
                for var, result in zip(operation.outputs, results, strict=True):
                    values[var] = _as_declared(result, var, operation.op_type in _EXACT)
                for var in step.done:
                    del values[var]
        return {var.name: values[var] for var in self._function.outputs}

    @staticmethod
    def _computation(operation: Any) -> Callable[..., Any]:
        if operation.op_type == "read_state":
            return lambda input: input.copy()
        if operation.op_type == "coreml_update_state":
            return _update_state
        return operators.OWN.get(operation.op_type) or _compat.value_inference(operation)


def _update_state(state: np.ndarray, value: np.ndarray) -> np.ndarray:
    state[...] = value
    return value


def _sources(operation: Any) -> Iterator[Var]:
    for source in operation.inputs.values():
        yield from source if isinstance(source, list | tuple) else [source]


def _constant(var: Var) -> Any:
    if var.dtype == types.str:
        return var.val
    return _as_declared(var.val if var.op.op_type == "const" else var.op.materialized_val_inference(), var)


def _as_declared(value: Any, var: Var, is_exact: bool = False) -> np.ndarray:
    """Return the value rounded to the type of ``var``, after checking that it has the shape that Core ML expects."""
    value = np.asarray(value)
    fits = (size == declared or _compat.is_symbolic(declared) for size, declared in zip(value.shape, var.shape))  # noqa: B905
    if value.ndim != var.rank or not all(fits):
        raise etx.RunError(f"Core ML's {var.name} has the shape {list(value.shape)}, and declares {list(var.shape)}.")
    if var.dtype != types.fp16:
        return value.astype(types.nptype_from_builtin(var.dtype), copy=False)
    if value.dtype == np.float16:
        return operators.tensor(value).float().numpy()
    value = value.astype(np.float32, copy=False)
    return value if is_exact else operators.tensor(value).half().float().numpy()
