"""This module holds the private names of torch that generation relies on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from etx._compat.patching import patch


@contextlib.contextmanager
def eager_kernel(namespace: str, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Run ``function`` in this thread in the place of an operator's ``CompositeExplicitAutograd`` kernel.

    The operator may be defined later, inside the block.
    """

    def own_kernel(*args: Any, **kwargs: Any) -> Any:
        operator = getattr(getattr(torch.ops, namespace), name).default
        return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)

    # The dispatcher has one table for all threads, so the kernel that it gets is the patch's switch.
    kernels = {name: own_kernel}
    with (
        patch(kernels, name, lambda _, *args, **kwargs: function(*args, **kwargs)),
        torch.library._scoped_library(namespace, "IMPL") as library,
    ):
        library.impl(name, kernels[name], "CPU")
        yield
