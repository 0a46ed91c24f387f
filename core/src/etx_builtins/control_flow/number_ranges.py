"""Give bounds to an integer that is read from a tensor, such as a count of true values. Planning memory needs them."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from etx._compat import torch_compat
from etx.graph import writes
from etx.graph.builder import Builder
from etx.graph.nodes import arguments, is_integer, is_tensor, packet_name, shape
from etx.spec.extensions import CaptureRewrite
from etx.steps.capture.rewrites import CapturedCall

aten = torch.ops.aten
_ANY = (-math.inf, math.inf)
# Each element of their result is an element of their first argument.
_PICKS = {
    *("max", "min", "amax", "amin", "select", "slice", "index", "index_select", "gather", "reshape", "view"),
    *("flatten", "squeeze", "unsqueeze", "clone", "alias", "detach", "contiguous"),
}


def _ends(node: Any) -> tuple[float, float]:
    """Return the lowest and the highest value that the elements of ``node`` can have."""
    if not is_tensor(node):
        return (node, node) if isinstance(node, int | float) else _ANY
    if node.meta["val"].dtype == torch.bool:
        return 0, 1
    if node.op != "call_function" or writes.may_change(node):
        return _ANY
    if node.target is operator.getitem:
        source: Any = node.args[0]
        return _ends(source.args[0]) if node.args[1] == 0 and packet_name(source) in ("max", "min") else _ANY
    name, given = packet_name(node), arguments(node)
    low, high = _ends(node.args[0]) if node.args else _ANY
    if name in _PICKS and "other" not in given:
        return low, high
    if name in ("to", "_to_copy") and node.meta["val"].dtype in (torch.int32, torch.int64):
        return (low, high) if max(-low, high) < 2**31 else _ANY
    if name in ("clamp", "clamp_min", "clamp_max"):
        for end, pick in (("min", max), ("max", min)):
            if given.get(end) is not None:
                low, high = map(pick, (low, high), _ends(given[end]))
        return low, high
    if name in ("sum", "count_nonzero", "argmax", "argmin") and is_integer(node):
        sizes = [torch_compat.size_range(size)[1] for size in shape(given["self"])]
        axes = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or range(len(sizes))
        count = math.prod(sizes[axis] or math.inf for axis in axes) if sizes else 1
        if name == "sum":
            return (low and min(low, 0) * count) or 0, (high and max(high, 0) * count) or 0
        return 0, count - name.startswith("arg")
    if name in ("add", "sub") and given["alpha"] == 1 and is_integer(node):
        other = _ends(given["other"])
        return (low + other[0], high + other[1]) if name == "add" else (low - other[1], high - other[0])
    return _ANY


def _is_unbounded(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.SymInt) and bool(node.users) and torch_compat.size_range(value)[1] is None


def _constrain(call: CapturedCall) -> None:
    low, high = _ends(call.node.args[0])
    if math.isfinite(low) and math.isfinite(high) and low < high:
        Builder(call.node.next)(aten.sym_constrain_range.default, call.node, min=math.floor(low), max=math.ceil(high))
        call.node.graph.owning_module.recompile()  # type: ignore[union-attr]


REWRITE = CaptureRewrite([aten.item.default, torch_compat.READ_NUMBER], _constrain, where=_is_unbounded)
