"""Run the passes of a stage: first the recipe's own pass objects, then the named ones."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from etx import _compat, graphs
from etx.catalog import PassEntry, find_pass
from etx.errors import ExportError, boundary
from etx.job import Job
from etx.pipeline.method import Method, check_and_keep
from etx.specs import Stage


def run_stage(job: Job, method: Method, stage: Stage) -> None:
    for item in (*recipe_passes(job, stage), *(entry for entry in job.passes if entry.spec.stage == stage)):
        run_one(job, method, item)


def run_one(job: Job, method: Method, item: Any) -> None:
    """``item`` is a named pass, its name, or a pass object."""
    item = find_pass(item) if isinstance(item, str) else item
    job.context.method = method.name
    quantization = job.recipe.quantization_recipe
    job.context.will_train = bool(quantization and quantization.is_qat and not method.calibrated_on)
    free = graphs.dynamic_sizes(method.program)
    if isinstance(item, PassEntry):
        name = item.name
        job.progress(f"Running {name}")
        program = _run_named(job, item, method.program)
    else:
        name = getattr(item, "__name__", type(item).__name__)
        with boundary(f"The pass {name} failed"):
            program = _apply(item, method.name, method.program)
    if graphs.dynamic_sizes(program) < free:
        raise ExportError(
            f"The pass {name} fixed a dynamic axis at the example's size.",
            "Skip that pass, or export with static shapes.",
        )
    method.reached(job, f"the pass {name}", program)
    job.context.method, job.context.will_train = None, False


def recipe_passes(job: Job, stage: Stage) -> Sequence[Any]:
    if stage == "aten":
        return job.recipe.pre_edge_transform_passes or ()
    if stage == "quantized":
        return job.recipe._after_quantization
    lowering = job.recipe.lowering_recipe
    return (lowering.edge_transform_passes or ()) if stage == "edge" and lowering else ()


def _run_named(job: Job, entry: PassEntry, program: ExportedProgram) -> ExportedProgram:
    result = entry.plugin.call("transform_graph", name=entry.spec.name, program=program, context=job.context)
    remedy = f"Skip it with --skip-pass {entry.name}, and report this to the makers of {entry.plugin.distribution}."
    if not isinstance(result, ExportedProgram):
        raise ExportError(f"The pass {entry.name} returned {type(result).__name__}, not an ExportedProgram.", remedy)
    with boundary(f"The pass {entry.name} left an invalid graph", remedy):
        graphs.repair(result)
    return result


def _apply(item: Any, method: str, program: ExportedProgram) -> ExportedProgram:
    """Apply a pass in any of the forms that ExecuTorch's recipes use."""
    from executorch.exir.pass_base import ExportedProgramPassBase

    if isinstance(item, ExportedProgramPassBase):
        return item(program).exported_program
    required = [
        p
        for p in inspect.signature(item).parameters.values()
        if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
    ]
    if len(required) == 2:
        result = item(method, program)
        if isinstance(result, ExportedProgram):
            graphs.repair(result)
            return result
        for made in result if isinstance(result, Iterable) else [result]:
            program = _apply(made, method, program)
        return program

    def on_module(module: GraphModule) -> PassResult:
        result = item(module)
        # Whatever the pass reports, its graph is kept: some forget to say that they changed it.
        return PassResult(getattr(result, "graph_module", result) or module, True)

    program = _compat.transform(program, on_module)
    graphs.repair(program)
    return program


class DelegateStage:
    """Runs the ``delegate`` passes when a backend asks, and knows which it never asked for."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._entries = [entry for entry in job.passes if entry.spec.stage == "delegate"]
        self.never_run = [entry.name for entry in self._entries]

    def __call__(self, program: ExportedProgram, only: Sequence[str] | None) -> ExportedProgram:
        for entry in self._entries:
            if only is None or entry.name in only:
                program = _run_named(self._job, entry, program)
                # A backend's own dialect is not one that the program's verifier knows.
                check_and_keep(self._job, f"delegate-{entry.name}", f"the pass {entry.name}", program, validate=False)
                self.never_run = [name for name in self.never_run if name != entry.name]
        return program
