"""The private names of torch and torchvision that these rewrites rely on."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from etx._compat.patching import replaced


@contextlib.contextmanager
def with_shapes_from(functions: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Have tracing get these composite operators' results from the functions, and not from taking them apart."""
    keys = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd

    def kernel(operator: Any, usual: Any, *args: Any, **kwargs: Any) -> Any:
        return (functions[operator] if isinstance(args[0], FakeTensor) else usual)(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        # Dynamo traces the bodies of control flow, and would take sizes that it has seen change for dynamic.
        stack.enter_context(torch._dynamo.config.patch(allow_rnn=True, automatic_dynamic_shapes=False))
        for operator in functions:
            usual = operator.py_kernels.get(keys[0]) or functools.partial(operator._op_dk, keys[0])
            own = dict.fromkeys(keys, functools.partial(kernel, operator, usual))
            stack.enter_context(replaced(operator, "py_kernels", operator.py_kernels | own))
            stack.enter_context(replaced(operator, "_dispatch_cache", {}))
        yield


def box_coder() -> type | None:
    """That of torchvision's detectors, if they are in use."""
    return getattr(sys.modules.get("torchvision.models.detection._utils"), "BoxCoder", None)


def with_code_of(function: Any, other: Any) -> contextlib.AbstractContextManager[None]:
    """Under whichever name ``function`` has been imported, it does what ``other`` does, with its own globals."""
    return replaced(function, "__code__", other.__code__)
