"""Questions about, and repairs to, an exported program, that several steps share."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx import GraphModule, Node

from etx import _compat

# The name of the model itself, for operators that are in none of its modules.
ROOT = "(model)"


def op_name(node: Node) -> str:
    """``aten.add.Tensor``, in the ATen and the Edge dialect alike."""
    schema = _compat.schema(node)
    if schema is None:
        return getattr(node.target, "__name__", str(node.target))
    return f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"


def module_paths(node: Node) -> list[str]:
    """The user's modules that ``node`` came from, outermost first, without the model itself."""
    stack = (node.meta.get("nn_module_stack") or {}).values()
    return [path for path, _ in stack if path and not path.startswith("_empty_nn_module_stack")]


def module_name(node: Node) -> str:
    return [ROOT, *module_paths(node)][-1]


def calls(module: GraphModule) -> Iterator[Node]:
    """Every operator call, those inside control flow included."""
    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            yield from (node for node in submodule.graph.nodes if node.op == "call_function")


def user_inputs(program: ExportedProgram) -> list[Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Any]:
    pairs = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)  # type: ignore[arg-type]
    return [node for node, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]


def example_count(value: torch.Tensor) -> int:
    """Its elements, at the sizes that were traced."""
    return math.prod(size if isinstance(size, int) else _compat.size_hint(size) or 1 for size in value.shape)


def argument(node: Node, name: str) -> Any:
    """An operator's argument by its name in the schema, however it was passed."""
    for position, declared in enumerate(_compat.schema(node).arguments):
        if declared.name == name:
            return node.args[position] if position < len(node.args) else node.kwargs.get(name, declared.default_value)
    return None


def set_argument(node: Node, name: str, value: Any) -> None:
    position = [declared.name for declared in _compat.schema(node).arguments].index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def rebuilt(program: ExportedProgram, module: GraphModule, **changes: Any) -> ExportedProgram:
    """A program like ``program`` around ``module``. Weights are shared unless ``changes`` replace them."""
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
    """A copy of the graph, and on request of the weights."""
    changes = copy.deepcopy({"state_dict": program.state_dict, "constants": program.constants}) if weights else {}
    module = copy.deepcopy(program.graph_module)
    # A copied node may not have the name of a Python builtin, such as input, but the signature refers to it so.
    for old, new in zip(program.graph.nodes, module.graph.nodes, strict=True):
        new.name = old.name
    module.recompile()
    return rebuilt(program, module, **changes)


def are_alike(first: ExportedProgram, second: ExportedProgram) -> bool:
    """Whether two programs have the same operators and arguments, and the very same weights."""

    def parts(program: ExportedProgram) -> list[Any]:
        graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule)]
        nodes = [(node.name, node.target, repr((node.args, node.kwargs))) for graph in graphs for node in graph.nodes]
        return [
            nodes,
            [{name: id(value) for name, value in held.items()} for held in (program.state_dict, program.constants)],
        ]

    return parts(first) == parts(second)


def dynamic_sizes(program: ExportedProgram) -> int:
    """How many sizes of the inputs are still free."""
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for value in values if isinstance(value, torch.Tensor) for size in value.shape]
    return sum(isinstance(size, torch.SymInt) and not _compat.size_expression(size).is_number for size in sizes)


def repair(program: ExportedProgram) -> None:
    """Do the bookkeeping that a pass may leave out: values and origins of new nodes, and output names."""
    with _compat.fake_mode(program):
        for node in program.graph.nodes:
            if node.op == "call_function" and "val" not in node.meta and node.users:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: _value(program, source))
                node.meta["val"] = node.target(*args, **kwargs)
    for node in reversed(program.graph.nodes):
        if node.op == "call_function" and "nn_module_stack" not in node.meta:
            for neighbour in (*node.users, *node.all_input_nodes):
                if "nn_module_stack" in neighbour.meta:
                    node.meta["nn_module_stack"] = neighbour.meta["nn_module_stack"]
                    break
    results: Any = program.graph.output_node().args[0]
    for result, spec in zip(results, program.graph_signature.output_specs, strict=True):
        if isinstance(result, Node) and isinstance(spec.arg, TensorArgument):
            spec.arg = TensorArgument(result.name)
    program.graph_module.recompile()


def _value(program: ExportedProgram, node: Node) -> Any:
    return getattr(program.graph_module, str(node.target)) if node.op == "get_attr" else node.meta["val"]


def eager(program: ExportedProgram) -> Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]:
    """The program as a function in PyTorch, with state of its own."""
    module = _compat.unlift(program)
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, buffer.clone())

    def run(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.no_grad():
            return [output.clone() for output in module(*(tensor.clone() for tensor in inputs))]

    return run
