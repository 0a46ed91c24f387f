"""This module replaces a library's function for one thread, for the length of a ``with`` block."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Any]


@dataclass
class _Switch:
    """A switch stands in a function's place while any thread patches it, and calls what each thread has chosen."""

    # Dynamo, which traces the bodies of control flow, can read a thread-local value but not a context variable.
    chosen: threading.local
    original: Function
    remove: Callable[[], object]
    users: int = 0


_switches: dict[tuple[int, Any], _Switch] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def patch(owner: Any, name: Any, replacement: Function, default: Function | None = None) -> Iterator[None]:
    """Send this thread's calls of ``owner.name`` to ``replacement(original, *args, **kwargs)`` inside the block.

    For example, ``with etx.patch(torch, "erf", lambda erf, x: erf(x.float())):``. Other threads reach the original,
    and the attribute is put back afterwards, also on an error. ``owner`` is a module, a class, an object, or a dict
    with the key ``name``. A method's arguments start with ``self`` or ``cls``. If ``owner`` may lack the name,
    ``default`` stands for the original.
    """
    key = id(owner), name
    with _lock:
        switch = _switches[key] = _switches.get(key) or _install(owner, name, default)
        switch.users += 1
    outer = getattr(switch.chosen, "function", switch.original)
    try:
        switch.chosen.function = functools.partial(replacement, outer)
        yield
    finally:
        switch.chosen.function = outer
        with _lock:
            switch.users -= 1
            if not switch.users:
                _switches.pop(key).remove()


def _install(owner: Any, name: Any, default: Function | None) -> _Switch:
    is_table = isinstance(owner, dict)
    access: Any = (operator.getitem, operator.setitem, operator.delitem) if is_table else (getattr, setattr, delattr)
    get, put, delete = access
    own = owner if is_table else vars(owner)
    original: Any = default if default and name not in own else get(owner, name)
    declared = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None
    decorator = type(declared) if isinstance(declared, staticmethod | classmethod) else None
    original, chosen = original.__func__ if decorator is classmethod else original, threading.local()

    @functools.wraps(original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(chosen, "function", original)(*args, **kwargs)

    remove = functools.partial(put, owner, name, own[name]) if name in own else functools.partial(delete, owner, name)
    put(owner, name, decorator(call) if decorator else call)
    return _Switch(chosen, original, remove)
