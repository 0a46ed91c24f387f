"""Precompute the results that do not depend on the inputs, and drop arithmetic that changes nothing."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch.fx import Node

from etx.graph.builder import Builder
from etx.graph.constants import Constants
from etx.graph.editor import Editor
from etx.graph.nodes import is_pure, is_tensor, op_name, same_shape, shape

aten = torch.ops.aten
_MAX_ELEMENTS = 1 << 24
# A folded result may be this many bytes larger than the constants that it replaces.
_SPARE_BYTES = 1 << 18
# Each operator maps to its identity element, and to whether that element may also be the first operand.
_NEUTRAL: dict[Any, tuple[int, bool]] = {
    aten.add.Tensor: (0, True),
    aten.sub.Tensor: (0, False),
    aten.mul.Tensor: (1, True),
    aten.div.Tensor: (1, False),
    aten.__and__.Tensor: (True, True),
    aten.bitwise_and.Tensor: (True, True),
    aten.logical_and.default: (True, True),
}
_BROADCASTING = {*_NEUTRAL, aten.where.self, aten.maximum.default, aten.minimum.default}
# Adding 0 turns -0 into 0, and these operators tell the two apart.
_SIGN_OF_ZERO = ("aten.atan2.", "aten.arctan2.", "aten.angle.", "aten.copysign.", "aten.signbit.")


def fold_constants(editor: Editor) -> None:
    """Store each result that does not depend on the inputs, unless the program would grow much. Use it as a step."""
    graph, constants = editor.graph, editor.constants
    values: dict[Node, Any] = dict(constants)
    for node in graph.nodes:
        if node.op == "call_function" and is_pure(node) and all(source in values for source in node.all_input_nodes):
            if not is_tensor(node) or _is_small(node):
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                # A call that fails here, such as on an index out of range, stays and fails at run time.
                with contextlib.suppress(RuntimeError, IndexError), torch.no_grad():
                    values[node] = node.target(*args, **kwargs)
    for node in reversed(list(graph.nodes)):
        if node.op != "call_function" or node not in values or not node.users:
            continue
        if all(user in values for user in node.users):
            continue
        value = values.pop(node)  # If it is not stored, its inputs are considered next.
        if isinstance(value, torch.Tensor) and all(user.op != "output" for user in node.users):
            is_broadcast = all(user.target in _BROADCASTING or _is_mask_of(user, node) for user in node.users)
            stored = _drop_repeats(value) if is_broadcast else value
            if stored.nbytes <= _freed_bytes(node, constants) + _SPARE_BYTES and editor.may_change(node):
                new = constants.add(node.name, stored)
                editor.replace(
                    node, new if stored is value else Builder(node)(aten.expand.default, new, list(value.shape))
                )


def _is_small(node: Node) -> bool:
    return all(isinstance(size, int) for size in shape(node)) and math.prod(shape(node)) <= _MAX_ELEMENTS


def _is_mask_of(user: Node, node: Node) -> bool:
    return user.target is aten.scaled_dot_product_attention.default and node not in user.args[:3]


def _drop_repeats(value: torch.Tensor) -> torch.Tensor:
    """Return ``value`` with size 1 on every axis along which it only repeats itself."""
    for axis, size in enumerate(value.shape):
        if size > 1 and torch.equal(value, value.narrow(axis, 0, 1).expand_as(value)):
            value = value.narrow(axis, 0, 1)
    return value


def _freed_bytes(node: Node, constants: Constants) -> int:
    if node in constants:
        return constants[node].nbytes
    return sum(_freed_bytes(source, constants) for source in node.all_input_nodes if len(source.users) == 1)


def drop_neutral(editor: Editor) -> None:
    """Drop ``x + 0``, ``x * 1`` and the like, and any ``expand`` whose user broadcasts anyway. Use it as a step."""
    sees_sign = any(op_name(node).startswith(_SIGN_OF_ZERO) for node in editor.graph.nodes)
    for node in list(editor.graph.nodes):
        if node.target not in _BROADCASTING or node.kwargs or (sees_sign and node.target is aten.add.Tensor):
            continue
        if (kept := _unchanged_operand(node, editor.constants)) is not None:
            if same_shape(shape(kept), shape(node)):
                editor.replace(node, kept)
                continue
            add = Builder(node)
            if (sizes := _result_sizes(add, node)) is not None:
                editor.replace(node, add(aten.expand.default, kept, sizes))
                continue
        for source in node.all_input_nodes:
            if source.target is aten.expand.default and shape(narrow := source.all_input_nodes[0]):
                others = [other for other in node.all_input_nodes if other is not source and is_tensor(other)]
                if any(same_shape(shape(other), shape(node)) for other in others) and editor.may_change(node):
                    node.replace_input_with(source, narrow)


def _unchanged_operand(node: Node, constants: Constants) -> Node | None:
    """Return the operand that ``node`` passes through because the other is its identity element, or None."""
    neutral, commutes = _NEUTRAL.get(node.target, (None, False))
    for kept, other in [node.args[:2], node.args[1::-1]][: 1 + commutes] if neutral is not None else ():
        while isinstance(other, Node) and other.target is aten.expand.default:
            other = other.args[0]
        value: Any = constants.get(other) if isinstance(other, Node) else other
        if isinstance(kept, Node) and is_tensor(kept) and kept.meta["val"].dtype == node.meta["val"].dtype:
            if neutral is not True or kept.meta["val"].dtype == torch.bool:
                if value is not None and bool(torch.as_tensor(value, dtype=torch.complex128).eq(neutral or 0).all()):
                    return kept
    return None


def _result_sizes(add: Builder, node: Node) -> list[Any] | None:
    """Return the sizes of ``node``'s result as arguments for ``expand``, or None if its operands do not give them."""
    sizes: list[Any] = []
    for axis, size in enumerate(shape(node), -len(shape(node))):
        owners = [
            source
            for source in node.all_input_nodes
            if is_tensor(source) and len(shape(source)) >= -axis and same_shape([shape(source)[axis]], [size])
        ]
        if not owners:
            return None
        given: Any = owners[0].args[1][axis] if owners[0].target is aten.expand.default else None  # type: ignore[index]
        sizes.append(given if isinstance(given, Node) else add.size(owners[0], axis))
    return sizes
