"""Find the counters and growing collections that a model keeps outside itself: in its class, a global or a closure."""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

_COLLECTIONS = (list, dict, set, collections.deque)
# A cache stops changing within this many calls.
_CALLS = 3


def summary(module: torch.nn.Module) -> dict[str, Any]:
    """Return a snapshot of the outside variables by name: each number, and each collection's length and numbers."""
    return {
        name: (len(value), [item for item in _items(value) if type(item) in (int, float, bool)])
        if isinstance(value, _COLLECTIONS)
        else value
        for name, value in _variables(module)
        if isinstance(value, (int, float, *_COLLECTIONS))
    }


def still_changing(module: torch.nn.Module, before: dict[str, Any], call: Callable[[], object]) -> list[str]:
    """Return the names of the variables that have changed since ``before``, and change again on each further call."""
    names = list(before)
    for number in range(_CALLS):
        if number:
            call()
        after = summary(module)
        names, before = [name for name in names if repr(before.get(name)) != repr(after.get(name))], after
        if not names:
            break
    return names


def _items(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value


def _variables(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of the model's classes, and the globals and closure variables of its functions."""
    classes = dict.fromkeys(kind for layer in module.modules() for kind in type(layer).__mro__)
    classes = {kind: None for kind in classes if not kind.__module__.startswith(("torch.", "builtins"))}
    members = [(f"{kind.__name__}.{name}", value) for kind in classes for name, value in vars(kind).items()]
    yield from members
    held = [value for layer in module.modules() for value in vars(layer).values()]
    for function in dict.fromkeys(filter(inspect.isfunction, [*held, *(value for _, value in members)])):
        code, known = function.__code__, function.__globals__
        yield from ((name, known[name]) for name in code.co_names if name in known)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell has no value yet.
                yield name, cell.cell_contents
