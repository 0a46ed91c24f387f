"""Compute with tensors the functions of a dynamic size for which the runtime has no operator, such as its root."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Node

from etx._compat.patching import Function, patch
from etx.graph.builder import EXACT, PREFERS_FLOAT, marking
from etx.graph.nodes import is_float, is_pointwise, op_name, packet_name
from etx.spec.extensions import CaptureRewrite
from etx.steps.capture.rewrites import CapturedCall

_WITHOUT_OPERATOR: dict[str, Callable[..., torch.Tensor]] = {"pow": torch.pow, torch.sym_sqrt.__name__: torch.sqrt}
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
# These take a tensor in the place of a number.
_READERS = ("add", "sub", "mul", "div")


def keeping_sizes_dynamic() -> AbstractContextManager[None]:
    """Have ``math.sqrt`` take a dynamic size as it is. It would fix that at the example's."""

    def root(original: Function, value: Any) -> Any:
        return torch.sym_sqrt(value) if isinstance(value, torch.SymInt | torch.SymFloat) else original(value)

    return patch(math, "sqrt", root)


def _is_number(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat)


def _as_tensor(call: CapturedCall, node: Any) -> Any:
    """Return a float64 tensor with the value of a number. Python computes in float64 too."""
    if not _is_number(node):
        return node
    function = _WITHOUT_OPERATOR.get(op_name(node)) or (node.target if node.target in _ARITHMETIC else None)
    if function is None:
        source = node.args[0] if node.target is torch.sym_float else node
        return call.trace(_traced(lambda size: torch.full((), size, dtype=torch.float64)), source)
    return call.trace(_traced(function), *(_as_tensor(call, operand) for operand in node.args))


def _traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function with its operators marked, so that none is quantized."""

    def call(*operands: Any) -> Any:
        with marking(EXACT, PREFERS_FLOAT):
            return function(*operands)

    return call


def _rewrite(call: CapturedCall) -> Any:
    """Give arithmetic on tensors a tensor, which a backend can take. Anything else reads the number back."""
    node = call.node
    _rewrite_readers(call, node)
    if not node.users:
        return []
    is_whole = isinstance(node.meta["val"], torch.SymInt)
    return call.trace(lambda x: (x.round().long() if is_whole else x).item(), _as_tensor(call, node))


def _rewrite_readers(call: CapturedCall, node: Node) -> None:
    for user in list(node.users):
        own = CapturedCall(user, call.constants, call.rewrites, call.control_flow)
        if user.target in _ARITHMETIC and _is_number(user):
            _rewrite_readers(call, user)
            if not user.users:
                user.graph.erase_node(user)
        elif packet_name(user) in _READERS and is_float(user) and is_pointwise(user) and user.args[1] is node:
            if op_name(user).endswith(".Tensor"):
                dtype = user.meta["val"].dtype
                user.update_arg(1, own.trace(_traced(lambda x, dtype=dtype: x.to(dtype)), _as_tensor(own, node)))


REWRITE = CaptureRewrite(list(_WITHOUT_OPERATOR), _rewrite, where=_is_number)
