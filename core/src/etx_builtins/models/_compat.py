"""This module holds the private names of torch and torchvision that these rewrites rely on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from etx._compat.patching import Function, patch

# This holds a copy of each function whose code has been replaced, by the function's name.
_copies: dict[str, Function] = {}


@contextlib.contextmanager
def with_shapes_from(functions: Mapping[Any, Function]) -> Iterator[None]:
    """Have tracing get each composite operator's result from its function, and not by decomposing the operator."""

    def kernel(function: Function, original: Function, *args: Any, **kwargs: Any) -> Any:
        return (function if isinstance(args[0], FakeTensor) else original)(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        # Dynamo traces the bodies of control flow, and would take sizes that it has seen change for dynamic.
        # Each thread has its own configuration.
        stack.enter_context(torch._dynamo.config.patch(allow_rnn=True, automatic_dynamic_shapes=False))
        for operator, function in functions.items():
            stack.callback(operator._dispatch_cache.clear)
            for key in (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd):
                stack.enter_context(patch(operator.py_kernels, key, functools.partial(kernel, function)))
            operator._dispatch_cache.clear()
        yield


def custom_operator_names() -> list[str]:
    """Return the names of the operators outside ATen, as a graph has them."""
    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names() if not name.startswith("aten::"))
    return [name if name.count(".") > 1 else f"{name}.default" for name in names]


def python_body(operator: Any) -> tuple[Function, str] | None:
    """Return the function that computes an operator, and the file that registered it, unless that is native code."""
    if definition := torch._library.custom_ops.OPDEFS.get(operator.name()):
        body = definition._init_fn
        return body, getattr(getattr(inspect.unwrap(body), "__code__", None), "co_filename", "<")
    places = re.findall(
        r"^(?:CPU|CompositeExplicit\S*): registered at (.+?):\d", torch._C._dispatch_dump(operator.name()), re.M
    )
    fake = torch._library.simple_registry.singleton.find(operator.name()).fake_impl.kernel
    if not places or not places[0].endswith((".py", "/dev/null")):
        return None
    kernel, keys = torch.library.get_kernel(operator, "CPU"), torch.DispatchKeySet(torch.DispatchKey.CPU)
    # torch.library.impl records its own file, and register_fake that of its caller.
    return functools.partial(kernel.call_boxed, keys), fake.source.rpartition(":")[0] if fake else places[0]


def box_coder() -> type | None:
    """Return the class that decodes the boxes of torchvision's detectors, or None if they are not imported."""
    return getattr(sys.modules.get("torchvision.models.detection._utils"), "BoxCoder", None)


@contextlib.contextmanager
def replacing_suppression(boxes: types.ModuleType, nms: Function, batched_nms: Function) -> Iterator[None]:
    """Send this thread's calls of the two functions of ``torchvision.ops.boxes`` to the given ones.

    A model may have imported them under any name, so their code is replaced by code that calls a patched copy.
    """
    with contextlib.ExitStack() as stack:
        for name, forward, ours in (("nms", _call_nms, nms), ("batched_nms", _call_batched_nms, batched_nms)):
            function = getattr(boxes, name)
            if function.__code__ is not forward.__code__:
                _copies[name] = types.FunctionType(function.__code__, function.__globals__, name)
                stack.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = forward.__code__
            stack.enter_context(patch(_copies, name, functools.partial(_call_instead, ours)))
        yield


def _call_instead(function: Function, _original: Function, *args: Any) -> Any:
    return function(*args)


# The code of these two runs with torchvision's globals, so it imports what it needs.
def _call_nms(boxes: Any, scores: Any, iou_threshold: float) -> Any:
    from etx_builtins.models._compat import _copies

    return _copies["nms"](boxes, scores, iou_threshold)


def _call_batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    from etx_builtins.models._compat import _copies

    return _copies["batched_nms"](boxes, scores, idxs, iou_threshold)
