"""Inspect a graph that has observers, and run it without letting them observe."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etx.graph import module_globs
from etx.graph.nodes import short_name
from etx_builtins.precision.clamps import clamped

_MOST_NAMES = 3


def observer_of(node: Any) -> Any:
    """Return the observer that the node calls, or None for any other node."""
    if not isinstance(node, Node) or node.op != "call_module":
        return None
    called = node.graph.owning_module.get_submodule(node.target)  # type: ignore[union-attr,arg-type]
    return called if hasattr(called, "calculate_qparams") else None


def bits(spec: Any) -> int:
    """Return the width of the integers of an observer or a specification. torch holds unsigned 16 bits in int32."""
    is_unsigned = (getattr(spec, "quant_min", None), getattr(spec, "quant_max", None)) == (0, 2**16 - 1)
    return 16 if is_unsigned else 8 * spec.dtype.itemsize


def _is_observer_or_clamp(node: Node) -> bool:
    return node.target is clamped or observer_of(node) is not None


def source_of(node: Node) -> Node:
    """Return the node whose value an observer receives."""
    while _is_observer_or_clamp(node):
        node = node.all_input_nodes[0]
    return node


def readers_of(node: Node) -> Iterator[Node]:
    """Yield the nodes that read the node's value, skipping observers and the clamps before them."""
    for user in node.users:
        yield from readers_of(user) if _is_observer_or_clamp(user) else [user]


class Unobserved(torch.fx.Interpreter):
    """An interpreter in which each observer passes its value on without recording it. The inputs are not changed."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, n: Node) -> Any:
        if (observer := observer_of(n)) is not None:
            self.look_at(n, observer, value := self.env[n.all_input_nodes[0]])
            return value
        value = super().run_node(n)
        return value.clone() if n.op == "placeholder" else value

    def look_at(self, node: Node, observer: Any, value: torch.Tensor) -> None:
        """Do nothing. A subclass overrides this to inspect the value that reaches an observer."""


def describe_modules(nodes: Iterable[Node]) -> str:
    """Return a short list of the nodes' modules for a note. A node in the root ``forward`` is named by its operator."""
    found = ((module_globs.module_name(node), short_name(node)) for node in nodes if node.op == "call_function")
    names = list(dict.fromkeys(operator if module == module_globs.ROOT else module for module, operator in found))
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")
