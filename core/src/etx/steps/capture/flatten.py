"""Give a captured program the calling convention of the later steps: it takes tensors and returns a tuple of them."""

from __future__ import annotations

import builtins
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from etx._compat import torch_compat
from etx.errors import UsageError
from etx.graph import programs
from etx.program import structure
from etx.steps.capture import inputs
from etx.steps.capture.inputs import Example


def _stand_ins(values: Sequence[Any], what: str) -> list[Any]:
    """Replace each tensor with a distinct empty one, which marks its position in the nesting. Constants are kept."""
    values = [value.meta.get("val") if isinstance(value, Node) else value for value in values]
    if any(isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) for value in values):
        raise UsageError(
            f"One of the model's {what} is a Python number that varies.", "Make it a tensor.", code="unsupported-model"
        )
    return [torch.empty(0) if isinstance(value, torch.Tensor) else value for value in values]


def expected_call(program: ExportedProgram) -> Example:
    """Return the call that an exported program expects, with stand-ins for its tensors."""
    nodes = programs.user_inputs(program)
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    leaves = _stand_ins([getattr(spec.arg, "value", node) for node, spec in zip(nodes, specs, strict=True)], "inputs")
    args, kwargs = torch_compat.unflatten(leaves, program.call_spec.in_spec)
    signature = program.module_call_graph[0].signature
    names = (signature.forward_arg_names if signature else None) or []
    # Keyword arguments were recorded in the caller's order, so their positions are known only if there is one.
    return inputs.describe(args, kwargs, names if len(names) == 1 else names[: len(args)])


def output_structure(program: ExportedProgram) -> tuple[structure.Structure, list[str]]:
    """Return the structure of the program's result, and the dotted name of each tensor in it."""
    tensors: dict[str, torch.Tensor] = {}
    leaves = _stand_ins(programs.user_outputs(program), "outputs")
    returns = structure.flatten(torch_compat.unflatten(leaves, program.call_spec.out_spec), "", tensors)
    return returns, list(tensors)


def flatten(program: ExportedProgram) -> ExportedProgram:
    """Return a flat program, without constant inputs and outputs or Python-only checks. This consumes ``program``."""
    graph, old = program.graph, copy.deepcopy(program.graph_signature)
    for node in graph.find_nodes(op="call_function", target=torch_compat.ASSERT_METADATA):
        graph.erase_node(node)
    input_specs = []
    for node, spec in zip(graph.find_nodes(op="placeholder"), old.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT and not isinstance(spec.arg, TensorArgument):
            for user in list(node.users):
                constant = getattr(spec.arg, "value", None)
                user.args, user.kwargs = torch.fx.map_arg(
                    (user.args, user.kwargs),
                    lambda arg, node=node, constant=constant: constant if arg is node else arg,  # type: ignore[misc]
                )
            graph.erase_node(node)
        else:
            if hasattr(builtins, node.name):  # Copying the graph would rename a node called input, say.
                node.name = node.target = spec.arg.name = f"{node.name}_argument"
            input_specs.append(spec)
    output = graph.output_node()
    kept: list[tuple[Node, OutputSpec]] = [
        (node, spec)
        for node, spec in zip(output.args[0], old.output_specs, strict=True)  # type: ignore[arg-type]
        if isinstance(spec.arg, TensorArgument) and spec.kind != OutputKind.USER_INPUT_MUTATION
    ]
    for node, returned in kept:
        returned.arg = TensorArgument(node.name)
    count = sum(spec.kind == OutputKind.USER_OUTPUT for _, spec in kept)
    if not count:
        raise UsageError("The model returns no tensor.", "Return its results from forward.", code="unsupported-model")
    output.args = (tuple(node for node, _ in kept),)
    program.graph_module.recompile()
    names = [spec.arg.name for spec in input_specs if spec.kind == InputKind.USER_INPUT]
    return programs.rebuilt(
        program,
        program.graph_module,
        graph_signature=ExportGraphSignature(input_specs, [spec for _, spec in kept]),
        module_call_graph=torch_compat.flat_call_graph(names, count),
        example_inputs=None,
    )
