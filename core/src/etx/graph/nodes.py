"""Inspect one node: its operator, its arguments and its result."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etx._compat import torch_compat

aten = torch.ops.aten
# These operators are pointwise, though torch does not tag them so.
_UNTAGGED = (aten.gelu.default, aten.hardswish.default, aten.leaky_relu.default, aten.relu6.default)
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack"})


def calls(module: GraphModule) -> Iterator[Node]:
    """Yield every operator call in ``module``, including those inside control flow."""
    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            yield from (node for node in submodule.graph.nodes if node.op == "call_function")


def reached(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Return the nodes in ``start``, and every node that can be reached from them by following ``neighbours``."""
    found = set(start)
    waiting = list(found)
    while waiting:
        new = set(neighbours(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def op_name(node: Node) -> str:
    """Return the operator's name, such as ``aten.add.Tensor``. It is the same in the ATen and Edge dialects."""
    return target_name(node.target)


def packet_name(node: Node) -> str:
    """Return the operator's name without its overload, as ``add_`` for ``aten.add_.Tensor``, or "" for a non-call."""
    return op_name(node).removeprefix("aten.").partition(".")[0] if node.op == "call_function" else ""


def short_name(node: Node) -> str:
    """Return ``packet_name`` without the underscore of an in-place operator, as ``add`` for ``aten.add_.Tensor``."""
    return packet_name(node).removesuffix("_")


def target_name(target: Any) -> str:
    schema = torch_compat.schema_of(target)
    if schema is None:
        return getattr(target, "__name__", str(target))
    return f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"


def arguments(node: Node) -> dict[str, Any]:
    """Return a call's arguments by their names in the schema, with defaults. A node without a schema has none."""
    schema = torch_compat.schema(node)
    declared = schema.arguments if schema else ()
    given = dict(zip((item.name for item in declared), node.args, strict=False)) | dict(node.kwargs)
    return {item.name: given.get(item.name, item.default_value) for item in declared}


def set_argument(node: Node, name: str, value: Any) -> None:
    position = list(arguments(node)).index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def is_tensor(node: Any) -> bool:
    """Tell whether ``node`` is a node whose result is one tensor."""
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def is_float(node: Any) -> bool:
    """Tell whether the result of ``node`` is one floating-point or complex tensor."""
    return is_tensor(node) and (node.meta["val"].is_floating_point() or node.meta["val"].is_complex())


def is_integer(node: Any) -> bool:
    """Tell whether the result of ``node`` is one tensor of integers. Booleans do not count."""
    return is_tensor(node) and not is_float(node) and node.meta["val"].dtype != torch.bool


def shape(node: Node) -> tuple[Any, ...]:
    """Return the shape of a node's result. A dynamic size is a ``torch.SymInt``; compare it with ``same_size``."""
    return tuple(node.meta["val"].shape)


def same_size(first: Any, second: Any) -> bool:
    """Tell whether two sizes are equal for every input. Plain ``==`` would fix a dynamic size at the example's."""
    return statically_known_true(first == second)


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Tell whether two shapes are equal for every input."""
    return len(first) == len(second) and all(map(same_size, first, second))


def is_pointwise(node: Node) -> bool:
    """Tell whether each element of the result depends only on the same element of each broadcast operand."""
    tags = getattr(node.target, "tags", ())
    return (torch.Tag.pointwise in tags or node.target in _UNTAGGED) and torch.Tag.nondeterministic_seeded not in tags


def is_pure(node: Node) -> bool:
    """Tell whether equal arguments give equal results. Quantize operators never count, as partitioners need them."""
    schema, tags = torch_compat.schema(node), getattr(node.target, "tags", ())
    if schema is None:
        return node.target is operator.getitem
    is_aten = schema.name.startswith(("aten::", "dim_order_ops::")) and "empty" not in schema.name
    return is_aten and bool(schema.returns) and not schema.is_mutable and torch.Tag.nondeterministic_seeded not in tags


def permutation(node: Any) -> list[int] | None:
    """Return the new order of the axes if ``node`` is a ``permute`` or a ``transpose``, and otherwise None."""
    if node.target is aten.permute.default:
        return [axis % len(shape(node)) for axis in node.args[1]]
    if node.target is not aten.transpose.int or not shape(node):
        return None
    order, (first, second) = list(range(len(shape(node)))), node.args[1:]
    order[first], order[second] = order[second], order[first]
    return order
