"""A rule describes a rewrite: a pattern, a check that says why it declines, and the nodes that replace a match."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher

from etx._compat import torch_compat
from etx.errors import ExportError
from etx.graph.builder import Builder
from etx.graph.constants import Constants
from etx.graph.editor import Editor
from etx.graph.nodes import arguments, is_tensor, same_shape, shape, target_name
from etx.graph.writes import written

_CLAMPS = (torch.ops.aten.relu.default, torch.ops.aten.relu6.default, torch.ops.aten.hardtanh.default)


@dataclass(frozen=True)
class Match:
    """One occurrence of a pattern. ``node`` computes its result, and ``match["name"]`` is one of its arguments.

    The arguments are named as in the operator's schema, or after the parameters of the pattern function.
    """

    node: Node
    arguments: Mapping[str, Any]
    editor: Editor

    def __getitem__(self, name: str) -> Any:
        if name not in self.arguments:
            raise KeyError(f"The pattern has no argument {name}; it has {', '.join(self.arguments)}")
        return self.arguments[name]

    @property
    def add(self) -> Builder:
        """A ``Builder`` that inserts new nodes before ``node``."""
        return Builder(self.node)

    @property
    def constants(self) -> Constants:
        return self.editor.constants

    def after_clamp(self, layer: Node, finish: Callable[[Node], Node]) -> Node | None:
        """Apply ``finish`` to ``layer``, and return the value that ``rewrite`` should return.

        If a ReLU or a similar clamp follows the match, it moves before ``finish``, so that a backend can fuse it.
        """
        user, *others = self.node.users
        if others or user.target not in _CLAMPS:
            return finish(layer)
        self.editor.replace(user, finish(self.add(user.target, layer, *user.args[1:], **user.kwargs)))
        return None


@dataclass(frozen=True)
class Rule:
    """A rule replaces each match of a pattern. Pass it to ``make_pass`` as a step.

    - ``pattern`` is an operator such as ``aten.gelu.default``, a function that calls such operators on its parameters,
      or a list of these.
    - ``rewrite(match)`` returns the node that replaces ``match.node``, or None if it has edited the graph itself.
    - ``where(match)`` narrows the pattern. If it is false, the match is silently ignored.
    - ``check(match)`` returns None, or a reason to leave the match alone. The reason goes into the manifest.
    """

    pattern: Any
    rewrite: Callable[[Match], Node | None]
    _: KW_ONLY
    where: Callable[[Match], object] | None = None
    check: Callable[[Match], str | None] | None = None

    def __call__(self, editor: Editor) -> None:
        patterns = self.pattern if isinstance(self.pattern, list | tuple) else [self.pattern]
        for match in _find_matches(patterns, editor):
            if self.where and not self.where(match):
                continue
            if reason := self.check and self.check(match):
                editor.decline(match.node, reason)
            elif editor.may_change(match.node) and (new := self.rewrite(match)) not in (None, match.node):
                _check_replacement(match.node, new)
                editor.replace(match.node, new)


def _find_matches(patterns: Sequence[Any], editor: Editor) -> Iterator[Match]:
    """Yield the matches lazily, so that none refers to a node that an earlier rewrite has replaced."""
    graph = editor.graph
    # Operators are matched by name, so that a pattern also fits the Edge dialect.
    present = {target_name(target): target for target in {n.target for n in graph.nodes if n.op == "call_function"}}
    operators = {present.get(target_name(item)) for item in patterns if torch_compat.schema_of(item)}
    for node in [node for node in graph.nodes if node.target in operators]:
        if node.users or written(node):
            yield Match(node, arguments(node), editor)
    for function in (item for item in patterns if not torch_compat.schema_of(item)):
        pattern = Graph()
        pattern.output(pattern.graph_copy(_trace_pattern(function), {}))
        for node in (node for node in pattern.nodes if node.op == "call_function"):
            node.target = present.get(target_name(node.target), node.target)
        names = [node.target for node in pattern.find_nodes(op="placeholder")]
        # Going backwards keeps each match's inputs in the graph, and leaves an overlapping match without users.
        for found in reversed(SubgraphMatcher(pattern, remove_overlapping_matches=False).match(graph)):
            if found.returning_nodes[0].users:
                yield Match(found.returning_nodes[0], dict(zip(names, found.placeholder_nodes, strict=True)), editor)


@functools.cache
def _trace_pattern(function: Any) -> Graph:
    remedy = "Write it with operators such as torch.ops.aten.mul.Tensor, use each parameter, and return one result."
    if not inspect.isfunction(function):
        raise ExportError(f"The pattern {function} is no operator with its overload.", remedy, code="bad-pattern")
    graph = torch.fx.symbolic_trace(function).graph
    *nodes, output = graph.nodes
    for node in nodes:
        if node.op != "placeholder" and not torch_compat.schema(node) and node.target is not operator.getitem:
            raise ExportError(
                f"A pattern has {target_name(node.target)}, which no exported graph has.", remedy, code="bad-pattern"
            )
        if not node.users:
            raise ExportError(f"A pattern does not use {node.name}.", remedy, code="bad-pattern")
    if getattr(output.args[0], "op", None) != "call_function":
        raise ExportError("A pattern does not return the result of one operator.", remedy, code="bad-pattern")
    return graph


def _check_replacement(old: Node, new: Any) -> None:
    """Raise unless ``new`` has the shape and dtype of ``old``. Its users are not retraced, so none would notice."""

    def described(node: Any) -> str:
        return f"{node.meta['val'].dtype} {list(shape(node))}" if is_tensor(node) else f"a {type(node).__name__}"

    if isinstance(new, Node) and not (is_tensor(old) and is_tensor(new)):
        return
    if not is_tensor(new) or old.meta["val"].dtype != new.meta["val"].dtype or _shapes_differ(shape(old), shape(new)):
        raise ExportError(
            f"A rule put {described(new)} in the place of {old.name}, which is {described(old)}.",
            "Return a node of the same shape and type, or decline that case in the rule's check.",
            code="bad-rewrite",
        )


def _shapes_differ(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Tell whether two shapes differ. Dynamic sizes that cannot be proved equal are compared at the example's size."""
    sizes = [
        [size if isinstance(size, int) else torch_compat.size_hint(size) for size in item] for item in (first, second)
    ]
    return not same_shape(first, second) and sizes[0] != sizes[1]
