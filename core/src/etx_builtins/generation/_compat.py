"""The private names of torch that generation relies on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def eager_kernel(namespace: str, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """``function`` in the place of an operator's own kernel, also if the operator is yet to be defined."""
    with torch.library._scoped_library(namespace, "IMPL") as library:
        library.impl(name, function, "CPU")
        yield
