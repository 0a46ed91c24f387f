"""Run a pass: prepare the graph, give the steps an ``Editor``, tidy up afterwards, and report what changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from etx._compat import torch_compat
from etx.graph import programs, writes
from etx.graph.constants import Constants
from etx.graph.layouts import LayoutGuard
from etx.graph.module_globs import module_name
from etx.graph.nodes import arguments

aten = torch.ops.aten
_DROPOUTS = (aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default)
# A rewrite may change a tensor's strides, and a view fails on some strides where a reshape does not.
_RESHAPE_FOR = {
    aten.view.default: aten.reshape.default,
    torch_compat.UNSAFE_VIEW: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
_MAX_MODULES_LISTED = 3


class PassContext(Protocol):
    """The part of an ``etx.Context`` that passes use."""

    options: Any
    will_train: bool
    largest_outlier: float
    came_quantized: bool
    state: dict[str, Any]

    def samples(self) -> Iterator[tuple[torch.Tensor, ...]]: ...

    def example(self) -> tuple[torch.Tensor, ...]: ...

    def keeps_float(self, node: Node) -> bool: ...

    def keeps_on_cpu(self, node: Node) -> bool: ...


@dataclass(frozen=True)
class PassResult:
    """The result of ``transform_graph``. ``declined`` gives the reasons why the pass left some matches alone."""

    program: ExportedProgram
    changed: bool
    declined: Sequence[str] = ()

    @property
    def status(self) -> str:
        """The outcome as the manifest states it: ``changed``, ``declined`` or ``unchanged``."""
        return "changed" if self.changed else "declined" if self.declined else "unchanged"


class Editor:
    """An editor gives a pass its ``graph``, the graph's ``constants`` and the export's ``context``.

    ``make_pass`` creates one for each run of the pass.
    """

    def __init__(self, program: ExportedProgram, context: PassContext) -> None:
        self.graph: Graph = program.graph
        self.context = context
        self._program = program
        self._layouts = LayoutGuard(program.graph_module)
        self.constants = Constants(program)
        self._before = programs.Snapshot(program)
        self._declined: dict[str, dict[str, None]] = {}

    def decline(self, node: Node, reason: str) -> None:
        """Record, for the manifest, why the pass left ``node`` alone."""
        self._declined.setdefault(reason, {})[module_name(node)] = None

    def may_change(self, node: Node) -> bool:
        """Tell whether ``node`` may be edited in place. Call this before every such edit.

        If an operator such as ``as_strided`` reads the node's memory layout, the node is declined and this is false.
        """
        reader = self._layouts.protected.get(node)
        if reader and not self._layouts.has_added(node):
            self.decline(node, f"{reader} depends on how its result lies in memory")
        return not reader

    def replace(self, node: Node, new: Node) -> None:
        """Replace the uses of ``node`` with ``new``, which must have the same values, if ``may_change`` allows it."""
        if self.may_change(node):
            _replace(node, new)

    def _finish(self) -> PassResult:
        writes.protect_old_state(self._program)
        self.constants.sweep()
        changed = any(map(self._before.has_changed, self.graph.nodes))
        self._layouts.drop_needless_copies(self._before)
        programs.name_outputs(self._program)
        notes = [f"{_join_module_names(list(places))}: {reason}" for reason, places in self._declined.items()]
        return PassResult(self._program, changed, notes)


def make_pass(
    *steps: Callable[[Editor], None], functional: bool = True
) -> Callable[[ExportedProgram, PassContext], PassResult]:
    """Return a function of a program and a context that runs ``steps`` in order, for ``transform_graph`` to call.

    A step is a ``Rule``, or any function that takes an ``Editor``. Every ``view`` becomes a ``reshape`` first. With
    ``functional``, in-place operators and dropout are removed too, and a graph that will be trained is declined. After
    the steps, unused nodes and constants are removed.
    """

    def run(program: ExportedProgram, context: PassContext) -> PassResult:
        if functional:
            if context.will_train:
                return PassResult(program, False, ["the graph is yet to be trained, so it needs its own parameters"])
            _drop_dropout(program.graph)
            program = writes.without_writes(program)
        reshape_for_view(program.graph)
        editor = Editor(program, context)
        for step in steps:
            step(editor)
        return editor._finish()

    return run


def reshape_for_view(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target in _RESHAPE_FOR:
            node.target = _RESHAPE_FOR[node.target]


def _replace(node: Any, new: Node) -> None:
    """Replace the uses of ``node``. The graph's output keeps it, unless ``new`` is a call that is not yet an output."""
    is_fit = new.op == "call_function" and not any(user.op == "output" for user in new.users)
    node.replace_all_uses_with(new, lambda user: user is not new and (is_fit or user.op != "output"))
    if not node.users:
        node.graph.erase_node(node)


def _drop_dropout(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _DROPOUTS and not arguments(node)["train"]:
            _replace(node, node.args[0])


def _join_module_names(places: Sequence[str]) -> str:
    more = f" and {len(places) - _MAX_MODULES_LISTED} more" if len(places) > _MAX_MODULES_LISTED else ""
    return ", ".join(places[:_MAX_MODULES_LISTED]) + more
