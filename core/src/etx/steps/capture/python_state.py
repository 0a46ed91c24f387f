"""Refuse state that a model keeps in plain Python attributes: tracing freezes it at its first value.

An attribute that changes and does not touch later results, such as a kept attention map or a cached table, is fine.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from etx import _compat
from etx.errors import EtxError, VerificationError, boundary
from etx.program import structure
from etx.program.signature import noise
from etx.steps.capture.inputs import Example
from etx.steps.capture.isolate import copy_for_inference

_TORCHS_OWN = set(vars(torch.nn.Module()))
_CALLS, _MOST_DEPTH = 4, 4
# A counter is also tried as it would be this many calls later.
_LEAPS = (10, 100, 1000, 10**6)

# The path of a module, and the name of one of its attributes.
Attribute = tuple[str, str]


class Watch:
    """Tells which attributes the last call of ``module`` changed. It works under tracing too, and so costs no call."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.changed: list[Attribute] | None = None
        self._before: dict[Attribute, list[Any]] = {}
        module.register_forward_pre_hook(self._begin, prepend=True)
        module.register_forward_hook(self._end)

    def _begin(self, module: torch.nn.Module, _args: Any) -> None:
        self.changed, self._before = None, _contents(module)

    def _end(self, module: torch.nn.Module, _args: Any, _output: Any) -> None:
        after = _contents(module)
        self.changed = [key for key in after if not _are_same(self._before.get(key, []), after[key])]
        self._before = {}


def _contents(module: torch.nn.Module) -> dict[Attribute, list[Any]]:
    known: dict[int, list[Any]] = {}
    found = {}
    for path, owner in module.named_modules():
        for name, value in vars(owner).items():
            if name not in _TORCHS_OWN:
                if id(value) not in known:
                    known[id(value)] = list(_leaves(value, _MOST_DEPTH))
                found[path, name] = known[id(value)]
        # A buffer that starts as None is no input of the graph.
        found |= {(path, name): [is_set] for name, is_set in _compat.buffer_slots(owner).items()}
    return found


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | set | collections.deque):
        inner = [*value, *value.values()] if isinstance(value, dict) else value
    elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, torch.Tensor | type(torch))):
        inner = list(vars(value).values())
    else:
        yield from (value.tobytes(),) if isinstance(value, np.ndarray) else (value, _compat.write_count(value))
        return
    for item in inner if depth else ():
        yield from _leaves(item, depth - 1)


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    plain = (int, float, str, bytes, bool)
    return len(first) == len(second) and all(
        a is b or (type(a) is type(b) and type(a) in plain and a == b) for a, b in zip(first, second, strict=True)
    )


def refuse(original: torch.nn.Module, example: Example, warn: Callable[[str], None]) -> None:
    """Call the model on several inputs, and see whether what each leaves in its attributes alters the next result."""
    used = copy_for_inference(original, share_parameters=True)
    watch, changed = Watch(used), list[Attribute]()
    for number in range(_CALLS):
        tensors = [
            x + noise(x.shape, x.dtype, number).abs() if number and x.is_floating_point() else x
            for x in example.tensors.values()
        ]
        result_with = _trial(original, used, example, tensors)
        if changed and (first := result_with({})) is not None:
            present = {key: _get(used, key) for key in changed}
            counters = {key: value for key, value in present.items() if type(value) in (int, float)}
            states = [present, *({key: n + leap for key, n in counters.items()} for leap in _LEAPS if counters)]
            for state in states if number == 1 else states[:1]:
                if _differ(first, result_with(state)):
                    alone = [key for key, value in state.items() if _differ(first, result_with({key: value}))]
                    raise _refusal(alone or list(state))
        if _result(used, example, tensors) is None or not watch.changed:
            return
        changed = list(dict.fromkeys([*changed, *watch.changed]))
    if counting := [key for key in watch.changed or () if type(_get(used, key)) is int]:
        warn(f"The model changes {_name(counting[0])} on each call. The program keeps the first value.")


def _trial(
    original: torch.nn.Module, used: torch.nn.Module, example: Example, tensors: Sequence[torch.Tensor]
) -> Callable[[dict[Attribute, Any]], list[torch.Tensor] | None]:
    """Gives the result of a new copy that has these attributes, and the buffers of ``used``."""

    def result_with(state: dict[Attribute, Any]) -> list[torch.Tensor] | None:
        module = copy_for_inference(original, share_parameters=True)
        shared: dict[int, Any] = {id(parameter): parameter for parameter in original.parameters()}
        buffers = {tuple(name.rpartition(".")[::2]): used.get_buffer(name) for name, _ in module.named_buffers()}
        for (path, name), value in (*buffers.items(), *state.items()):
            setattr(module.get_submodule(path), name, copy.deepcopy(value, shared))
        return _result(module, example, tensors)

    return result_with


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


def _refusal(keys: Sequence[Attribute]) -> VerificationError:
    return VerificationError(
        f"The model keeps state in the Python attribute {' and '.join(map(_name, keys[:3]))}: what one call leaves "
        "there changes the result of a later call. A program has no Python state, and would keep the first value.",
        "Make it a tensor with register_buffer in __init__, and update it in place; or pass it in and return it.",
        code="python-state",
    )
