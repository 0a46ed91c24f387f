"""Turn the bodies of a ``cond`` or a ``scan`` into programs of their own, each with its weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Node

from etx._compat import torch_compat
from etx.graph import control_flow, source_lines
from etx.graph.builder import EXACT, Builder, is_marked
from etx.graph.constants import Constants
from etx.graph.control_flow import ControlFlow, Site
from etx.graph.nodes import is_tensor, same_size, shape
from etx.graph.tracing import constant_value, trace

aten = torch.ops.aten
# This marks a branch that etx has inserted, as opposed to one of the model's.
OURS = "etx_own_control_flow"
# The most paths that Python's own decisions may make through one call of a module.
MOST_PATHS = 32

# A function that rewrites a freshly traced body, and returns it with the control flow inside it.
Finish = Callable[[ExportedProgram], tuple[ExportedProgram, Sequence[ControlFlow]]]


def body_of(node: Any, position: int) -> GraphModule:
    """Return the graph module that is the node's argument at ``position``."""
    return node.graph.owning_module.get_submodule(node.args[position].target)


def outline(node: Node, constants: Constants, finish: Finish) -> tuple[ControlFlow, list[Node]]:
    """Cut out the bodies of ``node``. Return them, and the results of the call that stands in for them."""
    add, args = Builder(node), list[Any](node.args)
    is_cond = node.target is torch_compat.COND
    state, sequences = ([], []) if is_cond else (list(args[1]), list(args[2]))
    modules = [body_of(node, position) for position in ((1, 2) if is_cond else (0,))]
    place = source_lines.short_location(node) if is_cond and not is_marked(node, OURS) else None
    site = Site("cond" if is_cond else "scan", len(state), len(sequences), place, is_marked(node, EXACT))
    operands = _Operands(add, constants, [*state, *sequences], list(args[3]), modules)
    examples = [node.meta["val"] for node in operands.passed]
    with torch_compat.fake_mode(node.graph):
        for index in range(len(state), len(state) + len(sequences)):
            examples[index] = examples[index].new_empty(examples[index].shape[1:])
    finished = [finish(export_body(operands.wrap_body(module, node), examples)) for module in modules]
    flow = ControlFlow(site, tuple(body for body, _ in finished), tuple(item for _, own in finished for item in own))
    first = [_predicate(add, args[0])] if is_cond else []

    def call(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(control_flow.CALL(flow.key, inputs), node.meta["val"], strict=True)
        return [torch.view_as_complex(new) if old.is_complex() else new for new, old in pairs]

    return flow, trace(add, constants, call, [*first, *operands.passed])


def _predicate(add: Builder, value: Any) -> Node:
    if not is_tensor(value):
        return add(aten.scalar_tensor.default, value, dtype=torch.bool)
    return value if value.meta["val"].dtype == torch.bool else add(aten.ne.Scalar, value, 0)


class _Operands:
    """The operands of the bodies, sorted into those that are passed and those that move into the bodies.

    ``passed`` holds the nodes that the call receives, all of which are real tensors. Of ``others``, the constants
    become weights of the bodies and are not passed.
    """

    def __init__(
        self, add: Builder, constants: Constants, first: list[Node], others: list[Any], modules: list[GraphModule]
    ) -> None:
        self._add, self.passed, self._weights = add, list[Node](), dict[str, torch.Tensor]()
        # Each function builds one input of a body, given the new graph and its placeholders.
        self._sources = list[Any](map(self._tensor, first))
        placeholders = [module.graph.find_nodes(op="placeholder")[len(first) :] for module in modules]
        tensors = [operand for operand in others if is_tensor(operand)]
        for operand, *taken in zip(others, *placeholders, strict=True):
            if not isinstance(operand, Node) or not any(node.users for node in taken):
                self._sources.append(lambda graph, inputs, value=operand: value)
            elif not is_tensor(operand):
                self._sources.append(self._number(operand, tensors))
            elif (value := constant_value(operand, constants)) is not None:
                self._weights[name := f"{operand.name}_{len(self._weights)}"] = value
                self._sources.append(lambda graph, inputs, name=name: graph.get_attr(name))
            else:
                self._sources.append(self._tensor(operand))

    def _tensor(self, node: Node) -> Callable[[Graph, list[Node]], Node]:
        index, is_complex = len(self.passed), node.meta["val"].is_complex()
        self.passed.append(self._add(aten.view_as_real.default, node) if is_complex else node)
        if is_complex:
            return lambda graph, inputs: graph.call_function(aten.view_as_complex.default, (inputs[index],))
        return lambda graph, inputs: inputs[index]

    def _number(self, node: Node, tensors: Sequence[Node]) -> Callable[[Graph, list[Node]], Node]:
        """Pass a size as the length of a tensor, and any other number as the value of a tensor."""
        value = node.meta["val"]
        sizes = (size for tensor in tensors for size in shape(tensor))
        if isinstance(value, torch.SymInt) and (
            not torch_compat.depends_on_values(value) or any(same_size(size, value) for size in sizes)
        ):
            source = self._tensor(self._add(aten.full.default, [node], 0.0))
            return lambda graph, inputs: graph.call_function(aten.sym_size.int, (source(graph, inputs), 0))
        dtype = {torch.SymInt: torch.int64, torch.SymBool: torch.bool}.get(type(value), torch.float64)
        source = self._tensor(self._add(aten.scalar_tensor.default, node, dtype=dtype))
        return lambda graph, inputs: graph.call_function(aten.item.default, (source(graph, inputs),))

    def wrap_body(self, module: GraphModule, origin: Node) -> GraphModule:
        """Return the body as a module that takes the ``passed`` tensors, and returns a tuple of real tensors."""
        graph, owner = Graph(), torch.nn.Module()
        inputs = [graph.placeholder(f"operand_{index}") for index in range(len(self.passed))]
        pairs = zip(module.graph.find_nodes(op="placeholder"), self._sources, strict=True)
        copies: Any = {node: source(graph, inputs) if node.users else None for node, source in pairs}
        graph.graph_copy(module.graph, copies)
        results = []
        for old in torch_compat.flatten(module.graph.output_node().args[0])[0]:
            is_complex = old.meta["val"].is_complex()
            results.append(
                graph.call_function(aten.view_as_real.default, (copies[old],)) if is_complex else copies[old]
            )
        graph.output(tuple(results))
        for node in graph.nodes:
            if node.op == "get_attr":
                value = self._weights.get(node.target)
                is_weight = value is not None and value.is_floating_point()
                found = getattr(module, node.target) if value is None else value
                setattr(owner, node.target, torch.nn.Parameter(found, requires_grad=False) if is_weight else found)
            elif node.op == "call_function":
                for key in ("nn_module_stack", "stack_trace"):
                    node.meta[key] = node.meta.get(key) or origin.meta.get(key)
        return GraphModule(owner, graph)


def _example_and_range(size: Any) -> tuple[int, int, int | None]:
    """Return the size to trace with, and the lowest and the highest size.

    A side of a Python loop takes a row by its number. So a small count of rows is traced at its largest, and may be
    one more, or tracing would find that the side of the last row has only one size.
    """
    low, high = torch_compat.size_range(size)
    if torch_compat.depends_on_values(size) and high is not None and low < high <= MOST_PATHS:
        return max(high, 2), low, max(high, 2) + 1
    return torch_compat.typical_size(size), low, high


def export_body(module: GraphModule, values: Sequence[torch.Tensor]) -> ExportedProgram:
    """Trace the body again, so that its sizes get symbols of their own."""
    sizes = [list(map(_example_and_range, value.shape)) for value in values]
    example = tuple(torch.zeros([item[0] for item in own], dtype=x.dtype) for own, x in zip(sizes, values, strict=True))
    shapes = tuple(
        {axis: Dim.DYNAMIC(min=low, max=high) for axis, (_, low, high) in enumerate(own) if low != high}
        for own in sizes
    )
    with torch.no_grad():
        return torch.export.export(module, example, dynamic_shapes=shapes, strict=False)
