"""Apply the plugins' capture rewrites to a graph, until none of them matches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from etx.errors import ExportError
from etx.graph import programs, tracing, writes
from etx.graph.builder import Builder
from etx.graph.constants import Constants
from etx.graph.control_flow import ControlFlow
from etx.graph.editor import reshape_for_view
from etx.graph.nodes import op_name, target_name
from etx.spec.extensions import CaptureRewrite

aten = torch.ops.aten
# A rewrite may bring in operators that another replaces, but no real chain of them is this long.
_MOST_ROUNDS = 100


@dataclass(frozen=True)
class CapturedCall:
    """The call that a rewrite is to replace. ``control_flow`` keeps alive the branches and loops that it cuts out."""

    node: Node
    constants: Constants
    rewrites: Sequence[CaptureRewrite]
    control_flow: list[ControlFlow]

    def trace(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Insert the operators that ``function`` calls, and return its result with a node for each tensor."""
        return tracing.trace(Builder(self.node), self.constants, function, *args, **kwargs)


def rewrite(program: ExportedProgram, rewrites: Sequence[CaptureRewrite]) -> tuple[ExportedProgram, list[ControlFlow]]:
    """Return the rewritten program, with the control flow that it calls. Earlier rewrites go before later ones."""
    graph, flows, declined = program.graph, list[ControlFlow](), set[Node]()
    if matches := _first_matches(graph, rewrites, declined):
        constants = Constants(program)
        for _ in range(_MOST_ROUNDS):
            for node in graph.find_nodes(op="call_function", target=aten.detach_.default):
                node.target = aten.detach.default  # It follows each torch.tensor(), which is then no constant.
            for node, rule in matches:
                if (results := rule.rewrite(CapturedCall(node, constants, rewrites, flows))) is None:
                    declined.add(node)
                else:
                    tracing.replace_results(node, results)
            if not (matches := _first_matches(graph, rewrites, declined)):
                break
        else:
            cause = f"A plugin's capture rewrite of {op_name(matches[0][0])} brings that operator back each time."
            raise ExportError(cause, "Report this to the plugin's makers.", code="plugin-failed")
        reshape_for_view(graph)
        constants.sweep()
        _drop_unused_bodies(program.graph_module)
        programs.repair(program)
    return writes.without_aliased_writes(program), flows


def _first_matches(
    graph: Graph, rewrites: Sequence[CaptureRewrite], declined: set[Node]
) -> list[tuple[Node, CaptureRewrite]]:
    """Find the nodes of the first rewrite that has any."""
    calls = {node: op_name(node) for node in graph.nodes if node.op == "call_function" and node not in declined}
    for rule in rewrites:
        names = {item if isinstance(item, str) else target_name(item) for item in rule.operators}
        if nodes := [node for node, name in calls.items() if name in names and (not rule.where or rule.where(node))]:
            return [(node, rule) for node in nodes]
    return []


def _drop_unused_bodies(module: GraphModule) -> None:
    """torch's ``delete_all_unused_submodules`` also deletes the bodies within a body that is in use."""
    used = {str(node.target).partition(".")[0] for node in module.graph.nodes if node.op in ("get_attr", "call_module")}
    for name in dict(module.named_children()).keys() - used:
        delattr(module, name)
