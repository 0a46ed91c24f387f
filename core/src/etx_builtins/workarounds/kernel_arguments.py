"""Rewrite the arguments that PyTorch takes and the runtime's kernels refuse."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx._compat import executorch_compat
from etx.graph.builder import Builder
from etx.graph.nodes import arguments, calls, is_float, is_integer, is_tensor, op_name, packet_name, set_argument, shape

_WITH_INDEX = ("gather", "scatter", "scatter_add")
_WITH_NUMBER = ("aten.add.Scalar", "aten.sub.Scalar", "aten.rsub.Scalar", "aten.mul.Scalar")


def adapt(program: ExportedProgram) -> None:
    modules: set[Any] = {node.graph.owning_module for node in list(calls(program.graph_module)) if _adapt(node)}
    for module in modules:
        module.recompile()


def _adapt(node: Node) -> bool:
    given = arguments(node)
    if given.get("non_blocking"):  # It means nothing on one device.
        set_argument(node, "non_blocking", False)
        return True
    if packet_name(node) == "arange" and is_integer(node):
        return _count_in_integers(node, given)
    if packet_name(node) == "narrow_copy" and given["dim"] < 0:  # ExecuTorch 1.5's kernel would abort.
        set_argument(node, "dim", given["dim"] % len(shape(node)))
        return True
    if packet_name(node) in _WITH_INDEX:
        return _cast(node, "index", torch.int64)
    return op_name(node) in _WITH_NUMBER and is_float(node) and _cast(node, "self", node.meta["val"].dtype)


def _count_in_integers(node: Node, given: dict[str, Any]) -> bool:
    """PyTorch drops the fractions of the start and the step first. The kernel drops that of each result.

    ExecuTorch 1.5's kernel also takes no truth values.
    """
    is_refused = any(isinstance(given.get(name), float | bool) for name in ("start", "step"))
    if not is_refused or not isinstance(shape(node)[0], int):
        return False
    start, step = int(given["start"]), int(given.get("step", 1))
    node.args, node.kwargs = (start, start + step * shape(node)[0], step), {"dtype": node.meta["val"].dtype}
    return True


def _cast(node: Node, name: str, dtype: torch.dtype) -> bool:
    if not is_tensor(source := arguments(node)[name]) or source.meta["val"].dtype == dtype:
        return False
    set_argument(node, name, Builder(node)(executorch_compat.edge_operator("aten", "_to_copy"), source, dtype=dtype))
    return True
