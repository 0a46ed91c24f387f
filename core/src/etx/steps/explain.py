"""Find the line of the model that fixed a size or needs a missing kernel, and suggest a rewrite that works."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable, Mapping

from torch.fx import Node

from etx.errors import ExportError, is_user_code
from etx.graph import source_lines
from etx.graph.nodes import op_name

_LOOP_REMEDY = (
    "Loop with `torch.while_loop` while `step < x.shape[0]`, use a layer that loops by itself, or fix the size."
)
_KERNEL_REMEDY = "Do that step outside the model, and pass in its result; or write it with other operators."
_CUSTOM_REMEDY = "Write its body in Python with torch's operators only, or do that step outside the model."


def fixed_size(place: tuple[str, int] | None) -> tuple[str, str] | None:
    """Return the text of the user's line that fixed a dynamic axis, with a remedy if it is a loop, or else None."""
    if place is None or not is_user_code(place[0]):
        return None
    is_loop = re.search(r"\b(while|for)\b", linecache.getline(*place))
    return source_lines.quoted_line(*place), _LOOP_REMEDY if is_loop else ""


def lines_of(nodes: Iterable[Node]) -> dict[str, str]:
    """Map each operator's name without overload, such as ``aten.sort``, to the model's line that first calls it."""
    first: dict[str, Node] = {}
    for node in nodes:
        first.setdefault(op_name(node).rpartition(".")[0], node)
    return {name: line for name, node in first.items() if (line := source_lines.quoted(node, otherwise=""))}


def no_kernel(cause: str, lines: Mapping[str, str]) -> ExportError:
    """Return the error for a missing kernel, with the model's line. ``cause`` names kernels as the runtime does."""
    names = [f"{namespace}.{name}" for namespace, name in re.findall(r"(\w+)::(\w+)", cause)]
    where = next((f" The model calls it at {lines[name]}." for name in names if name in lines), "")
    if any(not name.startswith(("aten.", "prims.", "torchvision.", "quantized")) for name in names):
        return ExportError(
            f"{cause} It is a custom operator that cannot be traced.{where}", _CUSTOM_REMEDY, code="no-kernel"
        )
    return ExportError(cause + where, _KERNEL_REMEDY, code="no-kernel")
