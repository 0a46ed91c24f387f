"""Move the nodes of one path out of the graph that is being traced, into a body of their own."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from etx.graph import writes
from etx.graph.nodes import is_tensor, reached
from etx_builtins.control_flow import _compat

aten = torch.ops.aten


class CannotJoin(Exception):
    """Two paths cannot be the sides of one ``cond``. The text says why."""


@dataclass
class Side:
    """The nodes of a path, and what it returns. ``shared`` maps those before the decision to the ones that stay."""

    nodes: list[Node]
    result: Any
    shared: dict[Node, Node] = field(default_factory=dict)


class Recording:
    """The graph that is being traced."""

    def __init__(self) -> None:
        self._erased: set[Node] = set()

    @property
    def graph(self) -> Graph:
        return _compat.tracer().graph

    def last(self) -> Node:
        return next(iter(reversed(self.graph.nodes)))

    def since(self, start: Node) -> list[Node]:
        while start in self._erased:
            start = start.prev
        return list(itertools.takewhile(lambda node: node is not start, reversed(self.graph.nodes)))[::-1]

    def match(self, again: Sequence[Node], first: Sequence[Node]) -> dict[Node, Node]:
        """Pair the operators of a run with the start of a later one, which must do the same."""
        new, old = ([node for node in nodes if _is_operator(node)] for nodes in (again, first))
        if list(map(_form, new[: len(old)])) != list(map(_form, old)):
            raise CannotJoin("the module does not do the same when it is called again")
        return dict(zip(new, old, strict=False))

    def check(self, nodes: Iterable[Node]) -> None:
        if any(source in self._erased for node in nodes for source in node.all_input_nodes):
            raise CannotJoin("a tensor of one side is kept in a Python object, and used after the module has returned")

    def discard(self, nodes: Sequence[Node]) -> None:
        """Erase the nodes. The tracer may use a size again, or the result of a write to an older tensor."""
        gone = set[Node]()
        _compat.forget_counts()
        for node in (node for node in nodes if node not in self._erased):
            if writes.written(node) and is_tensor(node):
                node.target, node.args, node.kwargs = aten.alias.default, tuple(writes.written(node)[:1]), {}
            if not _is_reusable(node):
                gone.add(node)
        for node in sorted(reached(gone, lambda node: filter(_is_reusable, node.users)), reverse=True):
            if not node.users:
                self.graph.erase_node(node)
                self._erased.add(node)
            elif node.op != "get_attr":  # A constant of one side is an operand of the cond.
                raise CannotJoin("the module keeps a tensor from one call for the next")


class Body:
    """The body of a side. It takes ``operands``, a dict that both sides fill, and writes only to copies of them."""

    def __init__(self, recording: Recording, side: Side, operands: dict[Node, None]) -> None:
        self._graph, self._owner, self._shared, self._operands = Graph(), torch.nn.Module(), side.shared, operands
        self._copies: dict[Node, Node] = {}
        # The placeholder of each operand that it reads, and the copy of each one that it writes to.
        self._inputs: dict[Node, Node] = {}
        self.written: dict[Node, Node] = {}
        own = [node for node in side.nodes if node not in side.shared and _is_step(node, side)]
        recording.check(own)
        self._own = set(own)
        self._to_write = {self._base(target) for node in own for target in writes.written(node)}
        for node in own:
            self.copy_of(node)

    def _base(self, node: Node) -> Node:
        while source := writes.viewed(node := self._shared.get(node, node)):
            node = source
        return node

    def copy_of(self, node: Node) -> Node:
        """Return the body's node for one of the graph. A view or a number from outside is computed again."""
        node = self._shared.get(node, node)
        if node not in self._copies:
            if node.op == "get_attr" and isinstance(body := _attribute(node), GraphModule):
                self._owner.add_module(str(node.target), body)
            elif node not in self._own and not _is_number(node) and not writes.viewed(node):
                return self._copies.setdefault(node, self._operand(node))
            elif writes.written(node) and node not in self._own:
                return self.copy_of(writes.written(node)[0])
            self._copies[node] = self._graph.node_copy(node, self.copy_of)
        return self._copies[node]

    def _operand(self, node: Node) -> Node:
        self._operands[node] = None
        if node not in self._inputs:
            self._inputs[node] = self._graph.placeholder(f"operand_{node.name}")
            self._inputs[node].meta["val"] = node.meta["val"] if "val" in node.meta else _attribute(node)
        if node not in self._to_write:
            return self._inputs[node]
        self.written[node] = self._clone(self._inputs[node])
        return self.written[node]

    def _clone(self, node: Node, **options: Any) -> Node:
        clone = self._graph.call_function(aten.clone.default, (node,), options)
        clone.meta["val"] = node.meta["val"]
        return clone

    def finish(self, results: Sequence[Node]) -> GraphModule:
        """Return the body as a module. Call this once ``copy_of`` has been called for the results of both sides."""
        for node in reversed(list(self._operands)):
            if node not in self._inputs:
                self._operand(node)
            if (first := next(iter(self._graph.nodes))) is not self._inputs[node]:
                first.prepend(self._inputs[node])
        # The results of a cond share no memory, and both sides give them the same strides.
        self._graph.output(tuple(self._clone(node, memory_format=torch.contiguous_format) for node in results))
        return GraphModule(self._owner, self._graph)


def _attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(_compat.tracer().root)


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def _is_reusable(node: Node) -> bool:
    return node.target is aten.alias.default or _is_number(node)


def _is_operator(node: Node) -> bool:
    """Tell whether a node makes tensors. The nodes of numbers come when first needed, and so differ between runs."""
    is_stand_in = node.target is aten.alias.default  # See ``discard``.
    return (
        node.op == "call_function" and not is_stand_in and isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
    )


def _is_step(node: Node, side: Side) -> bool:
    """Tell whether a side must have the node even if no result depends on it, given that it is not shared."""
    is_after = not side.shared or node > next(reversed(side.shared))
    return node.op == "call_function" and is_after and not _is_number(node) and not _compat.is_mode_switch(node)


def _form(node: Node) -> tuple[Any, str]:
    return node.target, repr(torch.fx.map_arg((node.args, node.kwargs), lambda _: None))
