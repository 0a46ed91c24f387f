"""Run one pass on a module, and compare the results before and after."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from executorch.exir import to_edge
from torch.export import ExportedProgram

from etx._compat import executorch_compat
from etx.errors import UsageError
from etx.graph import PassResult, programs
from etx.job.plan import make_plan
from etx.job.recorder import Recorder
from etx.job.request import Request
from etx.pipeline import run as pipeline
from etx.registry.catalog import find_pass
from etx.spec.context import PassInputs
from etx.spec.recipe import ExportRecipe
from etx.steps.environment import exporting
from etx.steps.passes import as_result
from etx.steps.quantize import weights
from etx.testing import comparison


def check_pass(
    graph_pass: str | Callable[[ExportedProgram, Any], Any],
    module: torch.nn.Module,
    example_inputs: Any,
    *,
    samples: Iterable[Any] = (),
    dynamic_shapes: Any = None,
    recipe: str | None = None,
    options: Mapping[str, Any] | None = None,
    atol: float = 1e-5,
    rtol: float = 1e-4,
) -> PassResult:
    """Capture ``module``, run one pass on it, and raise ``AssertionError`` if the pass changes a result.

    ``graph_pass`` is a full name, or a function of a program and a context. ``recipe`` and ``options`` only fill that
    context. The returned ``PassResult`` says what the pass did, and holds its program.

    Both graphs run in PyTorch: on the example, at the bounds of dynamic axes, on two shuffles of the example's floats,
    and on ``samples``. They also run on verification's probes, where a difference that rounding explains is allowed.
    """
    entry = find_pass(graph_pass) if isinstance(graph_pass, str) else None
    if entry and entry.spec.stage == "delegate":
        raise UsageError(f"{entry.name} runs inside a backend's lowering.", "Test it with etx.testing.Tester.")
    request = Request(
        model=module,
        example_inputs=example_inputs,
        recipe=recipe or ExportRecipe(),
        options=options or {},
        dynamic_shapes=dynamic_shapes,
        passes=[entry.name] if entry else [],
    )
    plan = make_plan(request, has_training=False)
    plan = dataclasses.replace(plan, recipe=ExportRecipe())
    with exporting(plan):
        (method,) = pipeline.capture(plan, Recorder(debug=False, keeps_stages=False))
        program = method.program
        if entry and entry.spec.stage == "edge":
            program = to_edge(program, compile_config=executorch_compat.edge_config(None, False)).exported_program()
        original = programs.copied(program, weights=True)
        reference = programs.eager(original)
        before, free = programs.Snapshot(program), programs.dynamic_sizes(program)
        plan.context.method, plan.context._supplies = method.name, PassInputs(example=tuple(method.example))
        if entry:
            returned = entry.plugin.call("transform_graph", name=entry.spec.name, program=program, context=plan.context)
        else:
            returned = graph_pass(program, plan.context)  # type: ignore[operator]
        result = as_result(returned, before, entry.name if entry else "under test", "Return a PassResult.")
        result.program.graph.lint()
        if programs.dynamic_sizes(result.program) < free:
            raise AssertionError("The pass fixed a dynamic axis at the example's size.")
        actual = programs.eager(result.program)
        for sample in [*comparison.made_from_example(method, shuffles=2), *comparison.given(method, samples)]:
            columns = (method.signature.outputs, actual(sample.tensors), reference(sample.tensors))
            for spec, after, expected in zip(*columns, strict=True):
                comparison.assert_close(f"After the pass, on {sample.label}, {spec.name}", after, expected, atol, rtol)
        if weights.is_quantized(result.program) and not weights.is_quantized(original):
            return result  # As in verification, a quantized graph need not match the float one on the probes.
        start_before, start_after = (functools.partial(programs.eager, item) for item in (original, result.program))
        method = dataclasses.replace(method, program=original)
        is_halved = comparison.has_half_precision(result.program) and not comparison.has_half_precision(original)
        rounding = torch.finfo(torch.float16).eps if is_halved else 0.0
        comparison.assert_same_on_probes(method, start_before, start_after, plan.context, atol, rtol, rounding)
    return result
