"""Name the operators that no backend took and that take much of a program's time, with the model's line."""

from __future__ import annotations

import collections
import contextlib
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx._compat import torch_compat
from etx.errors import EtxError
from etx.graph import control_flow, programs, source_lines
from etx.graph.nodes import calls, op_name, packet_name
from etx.runtime import host
from etx.verification.verify import Verification
from etx_builtins.checking import profile
from etx_builtins.generation import generates

# An operator is named from this share of the time on, if that is at least so many milliseconds.
_SHARE, _LEAST_MS = 0.25, 0.1
# Measuring takes seconds. It is skipped if the slowest kernels could not reach that share beside the fastest products.
_SLOW_MS_PER_ELEMENT, _FAST_MS_PER_PRODUCT = 2e-5, 2e-8
_PRODUCTS = ("convolution", "mm", "bmm", "addmm", "_cdist_forward")


@dataclass(frozen=True)
class Portable:
    """The calls of one operator on a portable kernel: how many elements they touch, and the line of the largest."""

    elements: int
    place: str


def _elements(node: Node) -> int:
    values = torch_compat.flatten(node.meta.get("val"))[0]
    # A lookup reads only a few rows of its table.
    values += (
        []
        if packet_name(node).startswith(("embedding", "index"))
        else [x.meta.get("val") for x in node.all_input_nodes]
    )
    count = max((programs.example_numel(value) for value in values if isinstance(value, torch.Tensor)), default=0)
    return count * 100 if packet_name(node) in _PRODUCTS else count


def record(program: ExportedProgram, left: dict[str, Portable]) -> None:
    """Put a lowered method's or body's portable operators into ``left``, by kernel. The largest use of each is kept."""
    found = collections.defaultdict(list)
    for node in (node for node in calls(program.graph_module) if torch_compat.schema(node)):
        if op_name(node) != str(control_flow.CALL):
            found[op_name(node).split(".")[1]].append(node)
    for name, nodes in found.items():
        own = Portable(sum(map(_elements, nodes)), source_lines.quoted(max(nodes, key=_elements)))
        left[name] = max(left.get(name, own), own, key=lambda item: item.elements)


def note_slow_ones(job: Verification, left: dict[str, dict[str, Portable]]) -> None:
    """Time each method on its example, if it has a backend and runs on this machine as it will on a device."""
    if job.runner.name != host.NAME or generates(job.methods[0]):
        return
    for method in (method for method in job.methods if method.name in left):
        own, products = left[method.name], programs.products(method.first_graph)
        worst = max((item.elements for item in own.values()), default=0) * _SLOW_MS_PER_ELEMENT
        if worst < max(_LEAST_MS, _SHARE * products * _FAST_MS_PER_PRODUCT):
            continue
        with contextlib.suppress(EtxError):
            inputs = method.signature.encode(method.example)
            for row in job.child.call(profile.breakdown, job.buffer, method.name, inputs, 1):
                name = row["name"].partition(".")[0]
                if name in own and row["share"] >= _SHARE and row["ms"] >= _LEAST_MS:
                    job.context.note(
                        f"{name} takes about {row['share'] * 10:.0f}0% of the time of {method.name}, on a portable CPU "
                        f"kernel. The model calls it at {own[name].place}."
                    )
