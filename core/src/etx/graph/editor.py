"""One run of a pass: what it needs of a graph before it starts, the bookkeeping afterwards, and its report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
# A view fails on some layouts, which a rewrite may bring about.
_RESHAPE_FOR = {
    aten.view.default: aten.reshape.default,
    torch_compat.UNSAFE_VIEW: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
_MOST_PLACES = 3


class PassContext(Protocol):
    """An ``etx.Context``, as far as passes use it."""

    options: Any
    will_train: bool
    largest_outlier: float
    came_quantized: bool
    state: dict[str, Any]

    def keeps_float(self, node: Node) -> bool: ...

    def keeps_on_cpu(self, node: Node) -> bool: ...


@dataclass(frozen=True)
class PassResult:
    """What ``transform_graph`` returns to say what it did. ``declined`` has the reasons for what it left alone."""

    program: ExportedProgram
    changed: bool
    declined: Sequence[str] = ()

    @property
    def status(self) -> str:
        """``changed``, ``declined`` or ``unchanged``, as in the manifest."""
        return "changed" if self.changed else "declined" if self.declined else "unchanged"


class Editor:
    """The ``graph`` that a pass is working on, with its ``constants`` and the export's ``context``.

    ``make_pass`` makes one for each run.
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
        """Ask before editing a node in place. If ``as_strided`` or its like reads its layout, it is declined."""
        reader = self._layouts.protected.get(node)
        if reader and not self._layouts.has_added(node):
            self.decline(node, f"{reader} depends on how its result lies in memory")
        return not reader

    def replace(self, node: Node, new: Node) -> None:
        """Have the readers of ``node`` read ``new``, which has the same values, unless ``may_change`` says no."""
        if self.may_change(node):
            _replace(node, new)

    def _finish(self) -> PassResult:
        writes.protect_old_state(self._program)
        self.constants.sweep()
        changed = any(map(self._before.has_changed, self.graph.nodes))
        self._layouts.drop_needless_copies(self._before)
        programs.name_outputs(self._program)
        notes = [f"{_listed(list(places))}: {reason}" for reason, places in self._declined.items()]
        return PassResult(self._program, changed, notes)


def make_pass(
    *steps: Callable[[Editor], None], functional: bool = True
) -> Callable[[ExportedProgram, PassContext], PassResult]:
    """A function of a program and a context, for ``transform_graph`` to call, that runs the steps in turn.

    A step is a ``Rule``, or any function of an ``Editor``. Steps see every ``view`` as a ``reshape``. With
    ``functional`` they also see no in-place operator and no dropout, and a graph that is yet to be trained is declined.
    Afterwards, the nodes and constants that nothing reads are removed.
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
    """An output stays, unless ``new`` is fit to be one."""
    is_fit = new.op == "call_function" and not any(user.op == "output" for user in new.users)
    node.replace_all_uses_with(new, lambda user: user is not new and (is_fit or user.op != "output"))
    if not node.users:
        node.graph.erase_node(node)


def _drop_dropout(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _DROPOUTS and not arguments(node)["train"]:
            _replace(node, node.args[0])


def _listed(places: Sequence[str]) -> str:
    more = f" and {len(places) - _MOST_PLACES} more" if len(places) > _MOST_PLACES else ""
    return ", ".join(places[:_MOST_PLACES]) + more
