"""Refuse state that a model keeps in plain Python attributes, since tracing freezes it at its first value.

A table that is cached once is allowed. So is an attribute that each call overwrites without reading it, such as an
attention map.
"""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import enum
import functools
import itertools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from etx._compat import torch_compat
from etx.errors import EtxError, VerificationError, boundary
from etx.program import structure
from etx.program.signature import noise
from etx.steps.capture.capture import float_model
from etx.steps.capture.inputs import Example
from etx.steps.capture.isolate import copy_for_inference
from etx_builtins.guards import _compat, outside_state

_MODULE_ATTRIBUTES = set(vars(torch.nn.Module()))
KEEPS_CHANGING = "keeps changing from call to call, and may change any later result"
_CALLS, _MOST_DEPTH = 4, 4
_PLAIN = (numbers.Number, str, bytes, enum.Enum)

# The path of a module, and the name of one of its attributes.
Attribute = tuple[str, str]


@contextlib.contextmanager
def refusing_state(module: torch.nn.Module, original: torch.nn.Module, example: Example) -> Iterator[None]:
    """Watch ``module``, the copy of ``original`` that is being traced, and raise if the model keeps Python state."""
    watch, outside = Watch(module), outside_state.summary(module)
    try:
        yield
    except Exception:
        refuse(original, example)  # Such state may be the reason why tracing failed.
        raise
    finally:
        watch.stop()
    if watch.changed:
        refuse(original, example)
    inputs = list(example.tensors.values())
    if names := outside_state.still_changing(module, outside, lambda: float_model(original, example)(inputs)):
        raise refusal(names, KEEPS_CHANGING)


class Watch:
    """Forward hooks that record which attributes the last call of ``module`` changed.

    They also work during tracing, so no extra call of the model is needed.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.changed: list[Attribute] | None = None
        self._before: dict[Attribute, list[Any]] = {}
        self._hooks = (
            module.register_forward_pre_hook(self._begin, prepend=True),
            module.register_forward_hook(self._end),
        )

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _begin(self, module: torch.nn.Module, _args: Any) -> None:
        self.changed, self._before = None, _snapshot(module)

    def _end(self, module: torch.nn.Module, _args: Any, _output: Any) -> None:
        after = _snapshot(module)
        self.changed = [key for key in after if not _are_same(self._before.get(key, []), after[key])]
        self._before = {}


def _snapshot(module: torch.nn.Module) -> dict[Attribute, list[Any]]:
    """Return a snapshot of each attribute: the objects in it, and how often each tensor has been written to."""
    known: dict[int, list[Any]] = {}
    found = {}
    for path, owner in module.named_modules():
        if isinstance(owner, torch.jit.ScriptModule):  # Its Python attributes only cache its methods.
            continue
        for name, value in vars(owner).items():
            if name not in _MODULE_ATTRIBUTES:
                if id(value) not in known:
                    leaves = list(_leaves(value, _MOST_DEPTH))
                    known[id(value)] = [*leaves, *map(torch_compat.write_count, leaves)]
                found[path, name] = known[id(value)]
        # A buffer that starts as None is not an input of the graph.
        found |= {(path, name): [is_set] for name, is_set in _compat.buffer_slots(owner).items()}
    return found


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, enum.Enum):
        yield value
        return
    if isinstance(value, dict | list | tuple | set | collections.deque):
        inner = [*value, *value.values()] if isinstance(value, dict) else value
    elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, torch.Tensor | type(torch))):
        inner = list(vars(value).values())
    elif hasattr(value, "__slots__") and not callable(value) and not isinstance(value, torch.Tensor):
        inner = [getattr(value, name, None) for name in value.__slots__]
    else:
        yield _as_value(value)
        return
    for item in inner if depth else ():
        yield from _leaves(item, depth - 1)


def _as_value(leaf: Any) -> Any:
    """Return a snapshot of an object that changes in place, and any other object as it is."""
    if isinstance(leaf, np.ndarray | array.array | bytearray):
        return np.asarray(leaf).tobytes()
    return repr(leaf) if isinstance(leaf, itertools.count) else leaf


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(
        a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and a == b) for a, b in zip(first, second, strict=True)
    )


def refuse(original: torch.nn.Module, example: Example) -> None:
    """Call the model on several inputs, and refuse it if its attributes change a later result or keep a history."""
    used = copy_for_inference(original, share_parameters=True)
    watch, changed, gathering = Watch(used), list[Attribute](), list[Attribute]()
    for number in range(_CALLS):
        tensors = [
            x + noise(x.shape, x.dtype, number).abs() if number and x.is_floating_point() else x
            for x in example.tensors.values()
        ]
        trial = functools.partial(_run_copy, original, copy.deepcopy(_buffers(used)), example, tensors)
        first, fresh = trial({}) if changed else (None, None)
        if first is not None:
            state = {key: _get(used, key) for key in changed}
            if _differ(first, trial(state)[0]):
                alone = [key for key, value in state.items() if _differ(first, trial({key: value})[0])]
                raise refusal(list(map(_name, alone or changed)), "changes the result of a later call")
        if _result(used, example, tensors) is None or not watch.changed:
            return
        if first is not None and (
            unlike := [key for key in watch.changed if not _have_equal_attribute(used, fresh, key)]
        ):
            again = trial({})[1]  # A time stamp also differs between two first calls.
            gathering += [key for key in unlike if _have_equal_attribute(fresh, again, key)]
        changed = list(dict.fromkeys([*changed, *watch.changed]))
    if gathering := [key for key in watch.changed or () if key in gathering]:
        raise refusal(list(map(_name, gathering)), KEEPS_CHANGING)


def _buffers(module: torch.nn.Module) -> dict[Any, torch.Tensor]:
    return {tuple(name.rpartition(".")[::2]): buffer for name, buffer in module.named_buffers()}


def _run_copy(
    original: torch.nn.Module,
    buffers: dict[Attribute, torch.Tensor],
    example: Example,
    tensors: Sequence[torch.Tensor],
    state: dict[Attribute, Any],
) -> tuple[list[torch.Tensor] | None, Any]:
    """Run a new copy of the model that has these buffers and attributes. Return its outputs and the copy."""
    module = copy_for_inference(original, share_parameters=True)
    shared: dict[int, Any] = {id(parameter): parameter for parameter in original.parameters()}
    for (path, name), value in ({key: buffers[key] for key in _buffers(module)} | state).items():
        setattr(module.get_submodule(path), name, copy.deepcopy(value, shared))
    return _result(module, example, tensors), module


def _have_equal_attribute(first: Any, second: Any, key: Attribute) -> bool:
    """Tell whether the attribute is equal in both modules. Objects that have no plain value are compared by type."""

    def are_equal(a: Any, b: Any) -> bool:
        if type(a) is not type(b):
            return False
        return not _differ([a], [b]) if isinstance(a, torch.Tensor) else not isinstance(a, _PLAIN) or a == b

    ours, theirs = (list(_leaves(_get(module, key), _MOST_DEPTH)) for module in (first, second))
    return len(ours) == len(theirs) and all(map(are_equal, ours, theirs))


def _result(module: torch.nn.Module, example: Example, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    outputs: dict[str, torch.Tensor] = {}
    args, kwargs = example.call_with([tensor.clone() for tensor in tensors])
    try:
        with boundary("The model refuses the input"), torch.no_grad(), torch.random.fork_rng([]):
            structure.flatten(module(*args, **kwargs), "", outputs)
    except EtxError:
        return None
    return list(outputs.values())


def _differ(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor] | None) -> bool:
    return second is not None and not (
        [x.shape for x in first] == [x.shape for x in second]
        and all(torch.allclose(a, b, 1e-5, 0, equal_nan=True) for a, b in zip(first, second, strict=True))
    )


def _get(module: torch.nn.Module, key: Attribute) -> Any:
    return getattr(module.get_submodule(key[0]), key[1], None)


def _name(key: Attribute) -> str:
    return ".".join(filter(None, ("self", *key)))


def refusal(names: Sequence[str], effect: str) -> VerificationError:
    return VerificationError(
        f"The model keeps state in the Python attribute {' and '.join(names[:3])}: what one call leaves "
        f"there {effect}. A program has no Python state, and would keep the first value.",
        "Make it a tensor with register_buffer in __init__, and update it in place; or pass it in and return it. "
        "If it only counts or logs, remove it for the export.",
        code="python-state",
    )
