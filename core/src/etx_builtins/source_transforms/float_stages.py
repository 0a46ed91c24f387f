"""Recover a method's float graphs after a source transform, so that verification can check those too."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import programs
from etx.graph.nodes import op_name
from etx.job.method import Method, MethodSource, StageGraph
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.spec.context import Context
from etx.steps.capture.capture import capture_sources
from etx.verification.float_graph import has_quantization

# torchao keeps the integers of the weight ``a.weight`` under ``a.parametrizations.weight.original0``.
_PARAMETRIZED = "parametrizations."
_DEQUANTIZE, _QUANTIZE = "torchao.dequantize_affine.default", "torchao.quantize_affine.default"


def with_float_stages(methods: Sequence[Method], plan: Plan, recorder: Recorder) -> list[Method]:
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
        for method, twin in zip(methods, capture_in_float(methods, plan, recorder), strict=True)
    ]


def _restore_float_stages(method: Method) -> Method | None:
    count, stages = len(method.unquantized.stages) if method.unquantized else 0, []
    for stage in method.stages[:count]:
        if (program := _with_float_weights(stage.program, method.model.module)) is None:
            return None
        stages.append(replace(stage, program=program))
    rounded = [StageGraph("quantization", stage.program) for stage in method.stages[:count][-1:]]
    return replace(method, stages=(*stages, *rounded, *method.stages[count:]))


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
    return None if has_integers or has_quantization(program) else program


def _put_weight_back(program: ExportedProgram, integers: Node, dequantized: Node, model: Any) -> bool:
    name = program.graph_signature.inputs_to_parameters.get(integers.name, "")
    owner, found, rest = name.rpartition(_PARAMETRIZED)
    weight = operator.attrgetter(owner + rest.partition(".")[0])(model) if found else None
    if weight is None or weight.shape != dequantized.meta["val"].shape:
        return False
    program.state_dict[name] = torch.nn.Parameter(weight.detach().to(dequantized.meta["val"].dtype), False)
    integers.meta["val"] = dequantized.meta["val"]
    return True


def capture_in_float(methods: Sequence[Method], plan: Plan, recorder: Recorder) -> list[Method]:
    """Capture the same methods again, without the recipe's source transform."""
    shapes = plan.request.input_shapes, plan.request.dynamic_axes
    sources = [MethodSource(item.name, item.model, item.model.dynamic_shapes, *shapes, item.group) for item in methods]
    in_float = replace(plan, recipe=replace(plan.recipe, quantization_recipe=None), context=Context())
    return capture_sources(sources, in_float, replace(recorder, debug=False))
