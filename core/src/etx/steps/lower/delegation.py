"""Report which operators the backends took, and where each operator that they left came from."""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etx.graph import module_globs
from etx.graph.builder import cpu_reason, stays_on_cpu
from etx.graph.nodes import calls, op_name
from etx.steps.explain import lines_of


@dataclass
class Reasons:
    """This records why partitioners refused nodes. Lowering copies graphs, so the key of a node survives copying."""

    has_partitioners: bool
    kept: Sequence[str] = ()
    _given: dict[tuple[Any, str], str] = field(default_factory=dict)

    def add(self, node: Node, reason: str) -> None:
        self._given.setdefault(self._key(node), " ".join(str(reason).split()).rstrip("."))

    def of(self, node: Node) -> str:
        """Return the reason why ``node`` stayed on the CPU."""
        if not self.has_partitioners:
            return "the recipe has no backend"
        if op_name(node).startswith("quantized_decomposed."):
            return "it converts between float and integers, outside a partition"
        if module_globs.in_modules(node, self.kept):
            return "--keep-on-cpu names it"
        if reason := cpu_reason(node):
            return reason
        if stays_on_cpu(node) and self._key(node) not in self._given:
            return "a backend could lose a NaN, an Inf or the low bits of an integer"
        return self._given.get(self._key(node), "the backend does not take this operator")

    @staticmethod
    def _key(node: Node) -> tuple[Any, str]:
        return node.meta.get("debug_handle", node.name), op_name(node)


def _operators(module: GraphModule) -> list[Node]:
    """Return the calls that compute tensors, leaving out size arithmetic, ``getitem`` and control flow."""
    return [
        node
        for node in calls(module)
        if node.target is not operator.getitem
        and "." in op_name(node)
        and isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
    ]


def summarize(programs: Iterable[ExportedProgram], reasons: Reasons, libraries: Sequence[str] = ()) -> dict[str, Any]:
    """Return the manifest's ``delegation`` section. Operators in the namespaces ``libraries`` count as delegated."""
    from executorch.exir.lowered_backend_module import get_lowered_backend_modules

    partitions, stretches = [], []
    left: dict[str, list[Node]] = defaultdict(list)
    for program in programs:
        parts = (part for part in program.graph_module.modules() if isinstance(part, GraphModule))
        partitions += [partition for part in parts for partition in get_lowered_backend_modules(part)]
        stretches += _execution_map(program.graph_module)
        for node in _operators(program.graph_module):
            left[op_name(node)].append(node)
    taken = [_operators(partition.original_module.graph_module) for partition in partitions]
    backends: dict[str, dict[str, int]] = defaultdict(lambda: {"partitions": 0, "delegated_ops": 0})
    for partition, nodes in zip(partitions, taken, strict=True):
        backends[partition.backend_id]["partitions"] += 1
        backends[partition.backend_id]["delegated_ops"] += len(nodes)
    taken += [left.pop(op) for op in list(left) if op.partition(".")[0] in libraries]
    return {
        "partitions": len(partitions),
        "delegated_ops": sum(map(len, taken)),
        "backends": dict(backends),
        "fallback": [
            {
                "op": op,
                "count": len(nodes),
                "modules": list(dict.fromkeys(map(module_globs.module_name, nodes))),
                "reason": "; ".join(list(dict.fromkeys(map(reasons.of, nodes)))[:3]),
            }
            for op, nodes in sorted(left.items(), key=lambda item: (-len(item[1]), item[0]))
        ],
        "map": stretches,
    }


def _execution_map(module: GraphModule) -> list[dict[str, Any]]:
    """Describe each partition, and each run of CPU operators between partitions, in the order of execution."""
    found: list[tuple[str | None, list[Node]]] = []
    on_cpu = set(_operators(module))
    for node in _in_order(module):
        if op_name(node) == "executorch_call_delegate":
            partition = getattr(node.graph.owning_module, node.args[0].target)
            found.append((partition.backend_id, _operators(partition.original_module.graph_module)))
        elif node in on_cpu:
            if not found or found[-1][0] is not None:
                found.append((None, []))
            found[-1][1].append(node)
    stretches = []
    for backend, nodes in found:
        placed = [node for node in nodes if module_globs.module_paths(node)]
        # A weight may be dequantized long before its layer runs, so that node says little about the position.
        placed = [node for node in placed if "dequantize_per_channel" not in op_name(node)] or placed
        names = list(map(module_globs.module_name, placed)) or [module_globs.ROOT]
        stretches.append({"backend": backend, "ops": len(nodes), "from": names[0], "to": names[-1]})
    return stretches


def _in_order(module: GraphModule) -> Iterator[Any]:
    """Yield the graph's nodes, with the nodes of each body before the branch or loop that calls it."""
    for node in module.graph.nodes:
        for source in node.all_input_nodes:
            if source.op == "get_attr" and isinstance(body := getattr(module, source.target, None), GraphModule):
                yield from _in_order(body)
        yield node


def lines(programs: Iterable[ExportedProgram]) -> dict[str, str]:
    """Map each operator that was left on the CPU to the model's line that calls it."""
    return lines_of(node for program in programs for node in _operators(program.graph_module))


def with_modules(text: str, fallback: Sequence[dict[str, Any]]) -> str:
    """Add the user's modules after each kernel that ``text`` names, as in ``aten::sort.values (in head.rank)``."""

    def described(kernel: re.Match[str]) -> str:
        prefix = f"{kernel[1]}.{kernel[2]}."
        modules = [module for entry in fallback if entry["op"].startswith(prefix) for module in entry["modules"]]
        return f"{kernel[0]} (in {', '.join(modules[:3])})" if modules else kernel[0]

    return re.sub(r"(\w+)::(\w+)(?:\.\w+)?", described, text)
