"""Replace something of a library for the length of a ``with`` block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def with_global(module: ModuleType, name: str, value: object) -> Iterator[None]:
    """For the code of that module, a built-in function is another."""
    setattr(module, name, value)
    try:
        yield
    finally:
        vars(module).pop(name, None)
