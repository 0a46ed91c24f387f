"""Add nodes to a graph, each with its value and with the origin of the node that it replaces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etx_plugin_xnnpack import _compat

aten = torch.ops.aten

# A size is a number, or an axis of a node.
Size = int | tuple[Node, int]

_KEEP_FLOAT = "xnnpack_keep_float"
_UNTAGGED = (aten.gelu.default, aten.hardswish.default, aten.leaky_relu.default, aten.relu6.default)


def keeps_float(node: Node) -> bool:
    return bool(node.meta.get("custom", {}).get(_KEEP_FLOAT))


def keep_float(node: Node) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), _KEEP_FLOAT: True}


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)


def same(first: Any, second: Any) -> bool:
    """Whether two sizes are equal for every input. A plain ``==`` would fix a dynamic size at the example's."""
    return statically_known_true(first == second)


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result depends only on the same element of each operand, broadcast."""
    tags = getattr(node.target, "tags", ())
    return (torch.Tag.pointwise in tags or node.target in _UNTAGGED) and torch.Tag.nondeterministic_seeded not in tags


def arguments(node: Node) -> dict[str, Any]:
    """By their names in the schema, with the defaults."""
    declared = _compat.schema(node).arguments
    given = dict(zip((item.name for item in declared), node.args, strict=False)) | dict(node.kwargs)
    return {item.name: given.get(item.name, item.default_value) for item in declared}


def permutation(node: Any) -> list[int] | None:
    """The order of the axes, if ``node`` is a transpose of any kind."""
    if node.target is aten.permute.default:
        return [axis % len(shape(node)) for axis in node.args[1]]
    if node.target is not aten.transpose.int or not shape(node):
        return None
    order, (first, second) = list(range(len(shape(node)))), node.args[1:]
    order[first], order[second] = order[second], order[first]
    return order


class Builder:
    """Inserts before ``origin``. With ``keep_float``, the quantizer leaves the new nodes alone."""

    def __init__(self, origin: Node, keep_float: bool = False) -> None:
        self._origin = origin
        self._keep_float = keep_float

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self._origin.graph.inserting_before(self._origin):
            node = self._origin.graph.call_function(target, args, kwargs)
        node.meta.update(
            {key: self._origin.meta[key] for key in ("nn_module_stack", "stack_trace") if key in self._origin.meta}
        )
        if self._keep_float or keeps_float(self._origin):
            keep_float(node)
        values, named = torch.fx.map_arg((args, kwargs), lambda source: source.meta["val"])
        with _compat.fake_mode(self._origin):
            node.meta["val"] = target(*values, **named)
        return node

    def size(self, node: Node, axis: int) -> int | Node:
        size = shape(node)[axis]
        return size if isinstance(size, int) else self(aten.sym_size.int, node, axis % len(shape(node)))

    def reshape(self, node: Node, sizes: Sequence[Size]) -> Node:
        """XNNPACK takes a reshape only if its sizes are numbers, so a lone dynamic size is written as -1."""
        known = [size if isinstance(size, int) else shape(size[0])[size[1]] for size in sizes]
        if same_shape(known, shape(node)):
            return node
        varying = [index for index, size in enumerate(known) if not isinstance(size, int) or size == -1]
        if len(varying) == 1:
            known[varying[0]] = -1
            return self(aten.reshape.default, node, known)
        return self(aten.reshape.default, node, [size if isinstance(size, int) else self.size(*size) for size in sizes])
