"""Trace through a custom operator whose body is Python, since the runtime could never call that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from etx._compat import torch_compat
from etx.errors import ExportError, boundary, is_user_code
from etx.spec.extensions import CaptureRewrite
from etx.spec.recipe import ExportRecipe
from etx.steps.capture.rewrites import CapturedCall
from etx_builtins.models import _compat

# ``common/missing-kernels`` has better forms of these operators than their own bodies.
_SUBSTITUTED = ("transformers.", "torchvision.")


def create_rewrite(recipe: ExportRecipe) -> CaptureRewrite:
    partitioners = recipe.lowering_recipe.partitioners or () if recipe.lowering_recipe else ()
    names = [name for name in _compat.custom_operator_names() if not name.startswith(_SUBSTITUTED)]
    return CaptureRewrite(names, functools.partial(_rewrite, partitioners))


def _has_out_variant(operator: Any) -> bool:
    """Whoever defines one means to link a kernel for it."""
    packet = operator.overloadpacket
    schemas = (torch_compat.schema_of(getattr(packet, name)) for name in packet.overloads())
    return any(argument.is_out for schema in schemas for argument in schema.arguments)


def _rewrite(partitioners: Any, call: CapturedCall) -> Any:
    operator: Any = call.node.target
    found = _compat.python_body(operator)
    if found is None or _has_out_variant(operator) or not is_user_code(found[1]) or _belongs_to(found[1], partitioners):
        return None
    with contextlib.suppress(ExportError), boundary("The body cannot be traced"):
        return call.trace(functools.partial(_call, found[0]), *call.node.args, **call.node.kwargs)
    return None  # A backend may still take it. If none does, the error names it.


def _call(body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return torch_compat.map_tensors(torch.Tensor.contiguous, body(*args, **kwargs))


def _belongs_to(filename: str, partitioners: Any) -> bool:
    """Tell whether the file is in the package of one of the recipe's partitioners, which then takes the operator."""
    packages = {type(partitioner).__module__.partition(".")[0] for partitioner in partitioners}
    return any(part.removesuffix(".py") in packages for part in filename.replace("\\", "/").split("/"))
