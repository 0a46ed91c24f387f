"""Questions about one node: its operator, its arguments and its result."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etx._compat import torch_compat

aten = torch.ops.aten
# Pointwise, though torch does not tag them so.
_UNTAGGED = (aten.gelu.default, aten.hardswish.default, aten.leaky_relu.default, aten.relu6.default)
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack"})


def calls(module: GraphModule) -> Iterator[Node]:
    """Every operator call, those inside control flow included."""
    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            yield from (node for node in submodule.graph.nodes if node.op == "call_function")


def reached(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The nodes of ``start``, and all to which ``neighbours`` leads from them in any number of steps."""
    found = set(start)
    waiting = list(found)
    while waiting:
        new = set(neighbours(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def op_name(node: Node) -> str:
    """Such as ``aten.add.Tensor``, in the ATen and the Edge dialect alike."""
    return target_name(node.target)


def packet_name(node: Node) -> str:
    """Return the operator's name without its overload: ``add_`` for ``aten.add_.Tensor``, and "" for no call."""
    return op_name(node).removeprefix("aten.").partition(".")[0] if node.op == "call_function" else ""


def short_name(node: Node) -> str:
    """Return ``packet_name`` without the mark of an in-place form: ``add`` for ``aten.add_.Tensor`` too."""
    return packet_name(node).removesuffix("_")


def target_name(target: Any) -> str:
    schema = torch_compat.schema_of(target)
    if schema is None:
        return getattr(target, "__name__", str(target))
    return f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by their names in its schema, defaults included. Other nodes have none."""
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
    """Whether ``node`` is a node that gives one tensor."""
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def is_float(node: Any) -> bool:
    """Whether ``node`` gives one tensor of real or complex floats."""
    return is_tensor(node) and (node.meta["val"].is_floating_point() or node.meta["val"].is_complex())


def is_integer(node: Any) -> bool:
    """Whether ``node`` gives one tensor of integers. Booleans do not count."""
    return is_tensor(node) and not is_float(node) and node.meta["val"].dtype != torch.bool


def shape(node: Node) -> tuple[Any, ...]:
    """The sizes of a node's result. A dynamic one is a ``torch.SymInt``: compare it with ``same_size``."""
    return tuple(node.meta["val"].shape)


def same_size(first: Any, second: Any) -> bool:
    """Whether two sizes are equal for every input. A plain ``==`` would fix a dynamic size at the example's."""
    return statically_known_true(first == second)


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two shapes are equal for every input."""
    return len(first) == len(second) and all(map(same_size, first, second))


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result depends only on the same element of each operand, broadcast."""
    tags = getattr(node.target, "tags", ())
    return (torch.Tag.pointwise in tags or node.target in _UNTAGGED) and torch.Tag.nondeterministic_seeded not in tags


def is_pure(node: Node) -> bool:
    """Whether the same arguments give the same result. Quantizing operators do not count: partitioners need them."""
    schema, tags = torch_compat.schema(node), getattr(node.target, "tags", ())
    if schema is None:
        return node.target is operator.getitem
    is_aten = schema.name.startswith(("aten::", "dim_order_ops::")) and "empty" not in schema.name
    return is_aten and bool(schema.returns) and not schema.is_mutable and torch.Tag.nondeterministic_seeded not in tags


def permutation(node: Any) -> list[int] | None:
    """The order of the axes, if ``node`` is a ``permute`` or a ``transpose``."""
    if node.target is aten.permute.default:
        return [axis % len(shape(node)) for axis in node.args[1]]
    if node.target is not aten.transpose.int or not shape(node):
        return None
    order, (first, second) = list(range(len(shape(node)))), node.args[1:]
    order[first], order[second] = order[second], order[first]
    return order
