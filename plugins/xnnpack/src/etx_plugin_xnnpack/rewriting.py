"""What every rewrite for speed needs of a graph before it starts, and the bookkeeping afterwards."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

import etx
from etx_plugin_xnnpack import _compat
from etx_plugin_xnnpack.builder import Builder, arguments
from etx_plugin_xnnpack.constants import Constants

aten = torch.ops.aten
Pass = Callable[[ExportedProgram, etx.Context], ExportedProgram]

_DROPOUTS = (aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default)
# These read how a tensor lies in memory, which a rewrite may change.
_LAYOUT_READERS = ("as_strided", "sym_stride", "sym_storage_offset", "view.dtype", "view_as")


def rewrite(function: Callable[[Graph, Constants], None]) -> Pass:
    """A pass from a function that edits a graph with no writes, no dropout and no views, only reshapes.

    A graph that is yet to be trained is left alone: it needs its dropout and its own parameters.
    """

    @functools.wraps(function)
    def run(program: ExportedProgram, context: etx.Context) -> ExportedProgram:
        names = {str(target) for target in {node.target for node in program.graph.nodes if node.op == "call_function"}}
        if context.will_train or any(part in name for name in names for part in _LAYOUT_READERS):
            return program
        if not _normalize(program.graph):
            program = program.run_decompositions({})
            _normalize(program.graph)
        constants = Constants(program)
        function(program.graph, constants)
        constants.sweep()
        return program

    return run


def replace(node: Node, new: Node) -> None:
    """Have the readers of ``node`` read ``new``. An output stays, unless ``new`` is fit to be one."""
    is_fit = new.op == "call_function" and not any(user.op == "output" for user in new.users)
    node.replace_all_uses_with(new, lambda user: user is not new and (is_fit or user.op != "output"))
    if not node.users:
        node.graph.erase_node(node)


def _normalize(graph: Graph) -> bool:
    """False if a write is left. The core has made sure that no write is seen through a second name."""
    for node in list(graph.nodes):
        if node.target in (aten.view.default, _compat.UNSAFE_VIEW):
            node.target = aten.reshape.default
        elif node.target in _DROPOUTS and not arguments(node)["train"]:
            replace(node, node.args[0])
        elif (schema := _compat.schema(node)) and schema.is_mutable:
            name, _, overload = node.target.__name__.partition(".")
            target: Any = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
            if (
                target is None
                or node.all_input_nodes[0].op == "placeholder"  # State: after quantization, a copy writes it back.
                or _compat.schema_of(target).is_mutable
                or torch.Tag.nondeterministic_seeded in target.tags
            ):
                return False
            new, written = Builder(node)(target, *node.args, **node.kwargs), node.args[0]
            if new.meta["val"].dtype != node.meta["val"].dtype or any(user > node for user in written.users):
                graph.erase_node(new)
                return False
            graph.erase_node(new)
            node.target = target
    return True
