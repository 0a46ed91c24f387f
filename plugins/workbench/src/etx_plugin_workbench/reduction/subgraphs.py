"""Cut any set of a program's operators out as a program of its own, with the values that they really saw."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node


class _Recorder(torch.fx.Interpreter):
    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        # A later operator may write to it.
        is_stored = n.op == "get_attr" or not isinstance(result, torch.Tensor)
        self.seen[n] = result if is_stored else result.clone(memory_format=torch.contiguous_format)
        return result

    seen: dict[Node, Any]


class Cutter:
    """``steps`` are the operators that compute tensors from the inputs, in order."""

    def __init__(self, program: ExportedProgram, sample: Sequence[torch.Tensor]) -> None:
        self._module = program.module(check_guards=False)
        recorder = _Recorder(self._module)
        self._values = recorder.seen = {}
        with torch.no_grad():
            recorder.run(*(tensor.clone() for tensor in sample), enable_io_processing=False)
        self._varying: set[Node] = set()
        for node in self._module.graph.nodes:
            reads_inputs = node.op == "call_function" and self._varying.intersection(node.all_input_nodes)
            if (node.op == "placeholder" or reads_inputs) and isinstance(
                self._values[node], torch.Tensor | tuple | list
            ):
                self._varying.add(node)
        calls = (node for node in self._module.graph.nodes if node.op == "call_function" and node in self._varying)
        self.steps = [node for node in calls if node.target is not operator.getitem]

    def cut(self, steps: Sequence[Node]) -> ExportedProgram:
        graph, root, inputs = Graph(), torch.nn.Module(), []
        copies: dict[Node, Any] = {}
        inside = {*steps, *(user for node in steps for user in node.users if user.target is operator.getitem)}

        def outside(node: Node) -> Any:
            value = self._values[node]
            if isinstance(value, tuple | list) and node in self._varying:
                return [placeholder(item) for item in value]
            if node in self._varying:
                return placeholder(value)
            if not isinstance(value, torch.Tensor | torch.nn.Module):
                return value
            setattr(root, node.name, value if isinstance(value, torch.nn.Module) else torch.nn.Parameter(value, False))
            return graph.get_attr(node.name)

        def placeholder(value: torch.Tensor) -> Node:
            inputs.append(value)
            return graph.placeholder(f"x{len(inputs) - 1}")

        ordered = [node for node in self._module.graph.nodes if node in inside]
        for source in dict.fromkeys(source for node in ordered for source in node.all_input_nodes):
            if source not in inside:
                copies[source] = outside(source)
        for node in ordered:
            copies[node] = graph.call_function(node.target, *torch.fx.map_arg((node.args, node.kwargs), copies.get))  # type: ignore[arg-type]
        results = [node for node in ordered if isinstance(self._values[node], torch.Tensor)]
        graph.output(tuple(copies[node] for node in results if not node.users or not inside.issuperset(node.users)))
        return torch.export.export(GraphModule(root, graph), tuple(tensor.clone() for tensor in inputs), strict=False)
