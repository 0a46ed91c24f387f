"""Recover the graph from before quantization. Comparing it with the model shows faults that rounding would hide."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx.data.samples import Sample
from etx.errors import RunError, boundary
from etx.graph import programs
from etx.graph.nodes import op_name
from etx.job.method import Function, Method, StageGraph
from etx.job.request import Floors
from etx.steps.quantize import weights
from etx.verification import blame
from etx.verification.expectation import run_calls

# torchao keeps the integers of the weight ``a.weight`` under ``a.parametrizations.weight.original0``.
_PARAMETRIZED = "parametrizations."
_DEQUANTIZE, _QUANTIZE = "torchao.dequantize_affine.default", "torchao.quantize_affine.default"


def in_float(method: Method) -> Method | None:
    """Return the method with only its unquantized graphs, or None if it has none, as when the model came quantized."""
    if (before := method.unquantized) is None:
        return None
    # After training, the method has a different reference and has lost its earlier graphs.
    every = method.stages if method.reference is before.reference else before.stages
    stages = tuple(itertools.takewhile(lambda stage: not _has_quantization(stage.program), every))
    # A backend that computes in 16 bits may have narrowed the graph in any pass.
    stages = stages[: len(before.stages) if method.is_quantized else 1]
    return replace(before, program=stages[-1].program, stages=stages) if stages else None


def runnable(method: Method, sample: Sample) -> tuple[Method, Function]:
    """Return the method up to the last stage that PyTorch can run, and that stage's graph as a function.

    A pass may insert operators that only a backend implements.
    """
    for count in range(len(method.stages), 0, -1):
        start = functools.partial(method.stages[count - 1].start, bool(method.state))
        if run_calls(start, [sample]) is not None:
            return replace(method, stages=method.stages[:count]), _with_run_errors(start())
    raise blame.failure(method, f"the captured graph fails on {sample.label}", [sample], lambda start: True)


def _with_run_errors(function: Function) -> Function:
    def run(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with boundary("The graph before quantization fails", kind=RunError, code="wrong-capture"):
            return function(inputs)

    return run


def floors_in_float(usual_db: float, floors: Floors) -> Floors:
    """Return the floors for a float32 graph. The user's ``min_sqnr`` applies only if it is under ``usual_db``."""
    is_lowered = floors.min_sqnr is not None and floors.min_sqnr < usual_db
    return Floors(min_sqnr=floors.min_sqnr if is_lowered else None)


def with_float_stages(methods: Sequence[Method], capture_in_float: Callable[[], Sequence[Method]]) -> list[Method]:
    """Return the methods with float graphs as their first stages, after a source transform has quantized the model.

    The captured graphs get the model's own weights back. If that is not possible, the model is captured again in float.
    """
    restored = [_restore_float_stages(method) for method in methods]
    if all(restored):
        return [method for method in restored if method]
    return [
        replace(
            method,
            stages=(
                *twin.stages,
                *(replace(first, step="quantization") for first in method.stages[:1]),
                *method.stages[1:],
            ),
            control_flow=(*method.control_flow, *twin.control_flow),
        )
        for method, twin in zip(methods, capture_in_float(), strict=True)
    ]


def _restore_float_stages(method: Method) -> Method | None:
    count, stages = len(method.unquantized.stages) if method.unquantized else 0, []
    for stage in method.stages[:count]:
        if (program := _with_float_weights(stage.program, method.model.module)) is None:
            return None
        stages.append(replace(stage, program=program))
    rounded = [StageGraph("quantization", stage.program) for stage in method.stages[:count][-1:]]
    return replace(method, stages=(*stages, *rounded, *method.stages[count:]))


def _has_quantization(program: ExportedProgram) -> bool:
    return weights.is_quantized(program) or weights.count(program).quantized > 0


def _with_float_weights(program: ExportedProgram, model: Any) -> ExportedProgram | None:
    """Return a copy of the program with the model's float weights, or None if something in it stays quantized."""
    program = programs.copied(program)
    for node in [node for node in program.graph.nodes if node.op == "call_function" and op_name(node) == _DEQUANTIZE]:
        source = node.all_input_nodes[0]
        if source.op == "call_function" and op_name(source) == _QUANTIZE:
            node.replace_all_uses_with(source.all_input_nodes[0])
        elif _put_weight_back(program, source, node, model):
            node.replace_all_uses_with(source)
    program.graph.eliminate_dead_code()
    programs.name_outputs(program)
    stored = program.graph_signature.inputs_to_parameters
    has_integers = any(
        _PARAMETRIZED in stored.get(node.name, "") and node.users and not node.meta["val"].is_floating_point()
        for node in program.graph.find_nodes(op="placeholder")
    )
    return None if has_integers or _has_quantization(program) else program


def _put_weight_back(program: ExportedProgram, integers: Node, dequantized: Node, model: Any) -> bool:
    name = program.graph_signature.inputs_to_parameters.get(integers.name, "")
    owner, found, rest = name.rpartition(_PARAMETRIZED)
    weight = operator.attrgetter(owner + rest.partition(".")[0])(model) if found else None
    if weight is None or weight.shape != dequantized.meta["val"].shape:
        return False
    program.state_dict[name] = torch.nn.Parameter(weight.detach().to(dequantized.meta["val"].dtype), False)
    integers.meta["val"] = dequantized.meta["val"]
    return True
