"""``common/missing-kernels``: build each operator that has no kernel in ExecuTorch's runtime from those that do.

An operator gets our substitute if it has one, and otherwise PyTorch's own decomposition. A composite operator is
expanded first if lowering would expand it into such an operator, as it does ``quantile`` into ``sort``.
"""

from __future__ import annotations

import functools
import importlib.resources
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Builder, Editor, PassResult, arguments, keep_on_cpu, make_pass, op_name, trace
from etx_plugin_common import _compat
from etx_plugin_common.substitutes import (
    bags,
    convolutions,
    counting,
    experts,
    formulas,
    ordering,
    pooling,
    regions,
    sampling,
    scatters,
    special,
)

aten = torch.ops.aten
_MODULES = (bags, convolutions, counting, experts, formulas, ordering, pooling, regions, sampling, scatters, special)
_SUBSTITUTES = {name: function for module in _MODULES for name, function in module.SUBSTITUTES.items()}
# These are layers, which a quantizer should see. In the others, indices and counts must be exact.
_LAYERS = {*bags.SUBSTITUTES, *convolutions.SUBSTITUTES, *experts.SUBSTITUTES}
# PyTorch's decompositions call these, and the other primitives have the name of an operator.
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "convert_element_type": lambda a, dtype: a.to(dtype),
    "iota": lambda length, *, start, step, dtype, **_: torch.arange(length, dtype=dtype) * step + start,
}


@functools.cache
def _kernels() -> set[str]:
    listing = importlib.resources.files("executorch.kernels.portable").joinpath("functions.yaml").read_text()
    return set(re.findall(r"^- (?:op|func): ([\w.]+)", listing, re.MULTILINE))


def _has_kernel(target: Any) -> bool:
    from executorch.exir.operator.convert import to_out_variant

    try:
        return to_out_variant(target)[0].__name__ in _kernels()
    except (RuntimeError, AssertionError):  # It has no such variant, or has overloads for numbers, as ``pow`` does.
        return any(kernel.partition(".")[0] == target.overloadpacket.__name__ for kernel in _kernels())


def _decomposition(target: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """Return the function into which a call must be expanded, if any. The tensors are on the meta device."""
    packet = target.overloadpacket.__name__
    if target.namespace == "prims":
        return _PRIMITIVES.get(packet) or getattr(aten, packet, None)
    if target.namespace != "aten":
        return None
    if lowering := _compat.lowering_decomposition(target):
        calls = _compat.operators_called(functools.partial(lowering, *args, **kwargs))
        parts = (call for call in calls if call[0] is not target and call[0].namespace == "aten")
        return lowering if any(str(call[0]) in _SUBSTITUTES or _decomposition(*call) for call in parts) else None
    schema = _compat.schema(target)
    is_pure = not schema.is_mutable and not any(result.alias_info for result in schema.returns)
    is_pure &= any("Tensor" in str(result.type) for result in schema.returns)
    if not is_pure or not (expand := _compat.further_decomposition(target)) or _has_kernel(target):
        return None
    # Some only call a primitive that stands for the operator itself.
    inner = [call[0] for call in _compat.operators_called(functools.partial(expand, *args, **kwargs))]
    primitives = [_decomposition(item, (), {}) for item in inner if item.namespace == "prims"]
    is_circular = target in inner or any(item in (None, target.overloadpacket) for item in primitives)
    return expand if inner and not is_circular else None


class _Finder:
    """It finds the function that replaces a node, and remembers the answer for calls of the same form."""

    def __init__(self) -> None:
        self._known: dict[Any, Callable[..., Any] | None] = {}

    def __call__(self, node: Node) -> Callable[..., Any] | None:
        if node.op != "call_function" or not _compat.schema(target := _functional(node.target)):
            return None
        if str(target) in _SUBSTITUTES:
            return _SUBSTITUTES[str(target)]
        key = target, repr(torch.fx.map_arg((node.args, node.kwargs), _kind))
        if key not in self._known:
            self._known[key] = _decomposition(target, *torch.fx.map_arg((node.args, node.kwargs), _stand_in))
        return self._known[key]


def _functional(target: Any) -> Any:
    name, _, overload = getattr(target, "__name__", "").partition(".")
    is_in_place = name.endswith("_") and not name.endswith("__")
    return getattr(getattr(aten, name[:-1], None), overload, target) if is_in_place else target


def _kind(node: Node) -> Any:
    value = node.meta.get("val")
    return (value.dtype, value.dim()) if isinstance(value, torch.Tensor) else None


def _stand_in(node: Node) -> Any:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return torch.empty(list(map(_compat.typical_size, value.shape)), dtype=value.dtype, device="meta")
    return _compat.typical_size(value) if isinstance(value, torch.SymInt | torch.SymFloat) else value


def _substitute(find: _Finder, editor: Editor) -> None:
    # Each node comes with the operators that it is a part of. Two decompositions may each use the other's operator.
    waiting: list[tuple[Node, set[Any]]] = [(node, set()) for node in reversed(editor.graph.nodes)]
    while waiting:
        node, outer = waiting.pop()
        if not node.users or node.target in outer or _functional(node.target) is not node.target:
            continue
        if not (function := find(node)):
            continue
        before, name = node.prev, op_name(node)
        add = Builder(node, prefer_float=name not in _LAYERS)
        if name in _SUBSTITUTES:
            result = trace(add, editor.constants, function, **_with_hints(node, editor))
        else:
            result = trace(add, editor.constants, function, *node.args, **node.kwargs)
        if result is None:
            editor.decline(node, f"{name} has no substitute for these arguments")
            continue
        added = []
        while (before := before.next) is not node:
            added.append(before)
        for new in (new for new in added if new.target is aten.scatter.src):
            keep_on_cpu(new, "the last of several writes to one place must win")
        waiting += [(new, outer | {node.target}) for new in reversed(added)]
        _replace(node, result, editor)


def _with_hints(node: Node, editor: Editor) -> dict[str, Any]:
    """Return the arguments of a substitute, which sees no values."""
    return arguments(node) | bags.hints(node, editor.constants)


def _replace(node: Node, result: Any, editor: Editor) -> None:
    if isinstance(result, Node):
        pairs = [(node, result)]
    else:
        pairs = [(item, result[item.args[1]]) for item in node.users if item.users and item.target is operator.getitem]
    for old, new in pairs:
        if isinstance(new, list):
            _replace(old, new, editor)
            continue
        if new is None:
            editor.decline(node, "a result is read that its substitute does not give")
            continue
        if new.op != "call_function" or any(user.op == "output" for user in new.users):
            new = Builder(old)(aten.clone.default, new)  # The graph could not return it.
        editor.replace(old, new)


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    if not any(map(find := _Finder(), program.graph.nodes)):
        return PassResult(program, False)
    return make_pass(functools.partial(_substitute, find), functional=not context.will_train)(program, context)
