"""Copy, repair, compare and run whole exported programs. This module is not part of the public toolkit."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx import GraphModule, Node

from etx._compat import torch_compat
from etx.graph.nodes import calls, is_tensor, op_name


def user_inputs(program: ExportedProgram) -> list[Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Any]:
    pairs = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)  # type: ignore[arg-type]
    return [node for node, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]


def example_numel(value: torch.Tensor) -> int:
    """Return the number of elements in ``value``, with dynamic sizes as they were in the example."""
    return math.prod(map(_size_hint, value.shape))


def products(program: ExportedProgram) -> int:
    """Estimate how many multiplications the program's layers make in one call, at the example's sizes."""
    total = 0
    for node in calls(program.graph_module):
        name, values = op_name(node), list[Any](source.meta.get("val") for source in node.all_input_nodes)
        if not is_tensor(node) or len(values) < 2 or not all(isinstance(value, torch.Tensor) for value in values[:2]):
            continue
        first, second, result = (
            [_size_hint(size) for size in value.shape] for value in (*values[:2], node.meta["val"])
        )
        if name.startswith(("aten.linear.", "aten.conv")):
            total += math.prod(result) * math.prod(second[1:])
        elif name.startswith(("aten.matmul.", "aten.mm.", "aten.bmm.", "aten.addmm.")):
            total += math.prod(result) * (second if "addmm" in name else first)[-1]
        elif name.startswith("aten.scaled_dot_product_attention."):
            total += 2 * math.prod(result) * second[-2]
    return total


def _size_hint(size: Any) -> int:
    return size if isinstance(size, int) else torch_compat.size_hint(size) or 1


def rebuilt(program: ExportedProgram, module: GraphModule, **changes: Any) -> ExportedProgram:
    """Return a program like ``program`` that runs ``module``. Weights are shared unless ``changes`` replace them."""
    fields = {
        "graph_signature": copy.deepcopy(program.graph_signature),
        "state_dict": dict(program.state_dict),
        "range_constraints": dict(program.range_constraints),
        "module_call_graph": program.module_call_graph,
        "example_inputs": program.example_inputs,
        "constants": dict(program.constants),
        "verifiers": program.verifiers,
    }
    return ExportedProgram(root=module, graph=module.graph, **(fields | changes))


def copied(program: ExportedProgram, weights: bool = False) -> ExportedProgram:
    """Return a program with a copy of the graph. The weights are shared, unless ``weights`` asks to copy them too."""
    changes = copy.deepcopy({"state_dict": program.state_dict, "constants": program.constants}) if weights else {}
    module = copy.deepcopy(program.graph_module)
    # Copying renames a node that has the name of a builtin, such as input, but the signature still uses that name.
    for old, new in zip(program.graph.nodes, module.graph.nodes, strict=True):
        new.name = old.name
    module.recompile()
    return rebuilt(program, module, **changes)


class Snapshot:
    """A snapshot shows later which nodes were added or edited. It relies on fx replacing ``args`` at each edit."""

    def __init__(self, program: ExportedProgram) -> None:
        self._nodes = {node: (node.target, node.args, node.kwargs) for node in _nodes(program)}
        self._marks = [node.meta.get("custom") for node in self._nodes]
        self._weights = {name: (value, torch_compat.write_count(value)) for name, value in _weights(program).items()}

    def has_changed(self, node: Node) -> bool:
        before = self._nodes.get(node)
        return before is None or not all(map(operator.is_, before, (node.target, node.args, node.kwargs)))

    def differs_from(self, program: ExportedProgram) -> bool:
        """Tell whether any node, mark or weight of ``program`` was added, removed or edited since the snapshot."""
        nodes, weights = _nodes(program), _weights(program)
        if nodes != list(self._nodes) or any(map(self.has_changed, nodes)) or weights.keys() != self._weights.keys():
            return True
        if any(node.meta.get("custom") is not marks for node, marks in zip(nodes, self._marks, strict=True)):
            return True
        return any(
            weights[name] is not value or torch_compat.write_count(value) != count
            for name, (value, count) in self._weights.items()
        )


def _nodes(program: ExportedProgram) -> list[Node]:
    parts = (part for part in program.graph_module.modules() if isinstance(part, GraphModule))
    return [node for part in parts for node in part.graph.nodes]


def _weights(program: ExportedProgram) -> dict[str, Any]:
    return {**program.state_dict, **program.constants}


def dynamic_sizes(program: ExportedProgram) -> int:
    """Return how many sizes of the inputs are still dynamic."""
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for value in values if isinstance(value, torch.Tensor) for size in value.shape]
    return sum(isinstance(size, torch.SymInt) and not torch_compat.size_expression(size).is_number for size in sizes)


def repair(program: ExportedProgram) -> None:
    """Do the bookkeeping that a pass may omit: set the values and modules of new nodes, and the output names."""
    with torch_compat.fake_mode(program.graph):
        for node in program.graph.nodes:
            if node.op == "call_function" and "val" not in node.meta and node.users:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: value_of(program, source))
                node.meta["val"] = node.target(*args, **kwargs)
    for node in reversed(program.graph.nodes):
        if node.op == "call_function" and "nn_module_stack" not in node.meta:
            for neighbour in (*node.users, *node.all_input_nodes):
                if "nn_module_stack" in neighbour.meta:
                    node.meta["nn_module_stack"] = neighbour.meta["nn_module_stack"]
                    break
    name_outputs(program)
    program.graph_module.recompile()


def name_outputs(program: ExportedProgram) -> None:
    """Update the signature with the names of the nodes that the graph now returns."""
    results: Any = program.graph.output_node().args[0]
    for result, spec in zip(results, program.graph_signature.output_specs, strict=True):
        if isinstance(result, Node) and isinstance(spec.arg, TensorArgument):
            spec.arg = TensorArgument(result.name)


def value_of(program: ExportedProgram, node: Node) -> Any:
    return getattr(program.graph_module, str(node.target)) if node.op == "get_attr" else node.meta["val"]


def mute_assertions(module: GraphModule) -> Callable[[], None]:
    """Turn off the graph's assertions, and return a function that restores them, which retracing needs.

    The graph then runs as the lowered program does. Tracing assumes that a length is 2 or more, so the assertions would
    refuse the last position of a cache.
    """
    nodes = module.graph.find_nodes(op="call_function", target=torch_compat.ASSERT_SCALAR)

    def assign(conditions: Sequence[Any]) -> None:
        for node, condition in zip(nodes, conditions, strict=True):
            node.update_arg(0, condition)
        if nodes:
            module.recompile()

    restore = functools.partial(assign, [node.args[0] for node in nodes])
    assign([True] * len(nodes))
    return restore


def eager(
    program: ExportedProgram, state: Collection[str] | None = None
) -> Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]:
    """Return the program as a PyTorch function that has its own copy of the buffers.

    If ``state`` is given, only the buffers that it names are copied, and the graph's assertions are turned off.
    """
    module = torch_compat.unlift(program)
    if state is not None:
        mute_assertions(module)
    for path, owner in module.named_modules():
        for name, buffer in list(owner.named_buffers(recurse=False)):
            if state is None or f"{path}.{name}".removeprefix(".") in state:
                setattr(owner, name, buffer.clone())
    for node in filter(_dequantizes_weight, list(module.graph.nodes)):
        if state is None:  # Dequantize once: it takes as long as the rest of a call.
            values = torch.fx.map_arg(node.args, lambda source: operator.attrgetter(str(source.target))(module))
            module.register_buffer(f"{node.name}_values", node.target(*values, **node.kwargs))
            node.op, node.target, node.args, node.kwargs = "get_attr", f"{node.name}_values", (), {}
        elif node.users:  # PT2E puts them first, where all the float weights would be in memory at once.
            min(node.users).prepend(node)
    for node in filter(_dequantizes_groups, module.graph.nodes):
        node.target, node.args, node.kwargs = _dequantize_groups, node.args[:4], {}
    module.recompile()

    def run(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.no_grad():
            return [output.clone() for output in module(*(tensor.clone() for tensor in inputs))]

    run.module = module  # type: ignore[attr-defined]
    return run


def _dequantizes_groups(node: Node) -> bool:
    if node.op != "call_function" or op_name(node) != "torchao.dequantize_affine.default" or len(node.args) < 4:
        return False
    block: Any = node.args[1]
    is_stored = all(source.op == "get_attr" for source in node.all_input_nodes)
    return is_stored and len(block) == 2 and block[0] == 1 and node.meta["val"].dtype == torch.float32


def _dequantize_groups(
    integers: torch.Tensor, block: Sequence[int], scales: torch.Tensor, zeros: torch.Tensor | None
) -> torch.Tensor:
    """Dequantize a weight in groups. torchao's operator makes three copies, which dominates a large model's call."""
    values = integers.to(torch.float32, copy=True).view(-1, block[1])
    if zeros is not None and zeros.any():
        values.sub_(zeros.view(-1, 1))
    return values.mul_(scales.view(-1, 1)).view(integers.shape)


def _dequantizes_weight(node: Node) -> bool:
    is_conversion = node.op == "call_function" and "dequantize_per_channel" in op_name(node)
    return is_conversion and all(source.op == "get_attr" and len(source.users) == 1 for source in node.all_input_nodes)
