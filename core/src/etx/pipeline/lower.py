"""To the Edge dialect, its passes, and the backends' partitioners."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram

from etx import _compat
from etx.context import delegate_stage
from etx.errors import ExportError, boundary
from etx.job import Job
from etx.pipeline import delegation, integer_io, passes
from etx.pipeline.keep_on_cpu import Sparing
from etx.pipeline.method import Method, check_and_keep
from etx.recipe import LoweringRecipe


@dataclass(frozen=True)
class Lowered:
    manager: EdgeProgramManager
    delegation: dict[str, Any]
    # What the recipe's plugin adds to the manifest.
    figures: dict[str, Any]


class EdgeStage(ExportedProgramPassBase):
    """The whole stage as one pass, so that ExecuTorch can neither drop nor repeat a part of it."""

    def __init__(self, job: Job, method: Method) -> None:
        self._job, self._method = job, method

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        self._method.reached(self._job, "conversion to the Edge dialect", exported_program)
        passes.run_stage(self._job, self._method, "edge")
        return ExportedProgramPassResult(self._method.program, True)


def lower(job: Job, methods: Sequence[Method], etrecord: bool = False) -> Lowered:
    recipe = job.recipe.lowering_recipe or LoweringRecipe()
    partitioners = list(recipe.partitioners or ())
    if job.request.keep_on_cpu:
        partitioners = [Sparing(partitioner, job.request.keep_on_cpu) for partitioner in partitioners]
    has_passes = job.debug or recipe.edge_transform_passes or any(entry.spec.stage == "edge" for entry in job.passes)
    return partition(
        job,
        methods,
        lambda: to_edge_transform_and_lower(
            {method.name: method.program for method in methods},
            transform_passes={method.name: [EdgeStage(job, method)] for method in methods} if has_passes else None,
            partitioner=partitioners or None,
            compile_config=_compat.edge_config(recipe.edge_compile_config, recipe.check_ir_validity),
            generate_etrecord=job.debug or etrecord,
        ),
    )


def partition(job: Job, methods: Sequence[Method], delegate: Callable[[], EdgeProgramManager]) -> Lowered:
    """Call ``delegate``, which runs the partitioners, and account for what it gives."""
    job.progress("Lowering")
    recipe = job.recipe.lowering_recipe or LoweringRecipe()
    reasons = delegation.Reasons(bool(recipe.partitioners), job.request.keep_on_cpu)
    stage = passes.DelegateStage(job)
    with (
        boundary("Lowering failed", "Run with --debug for the traceback and the graph of each stage."),
        _compat.rejections(reasons.add),
        _offering(stage),
        recipe.scope(job.context) if recipe.scope else nullcontext(),
    ):
        manager = delegate()
        for make_passes in job.recipe._after_lowering:
            if made := make_passes(manager):
                manager = manager.transform(made)
    programs = {method.name: manager.exported_program(method.name) for method in methods}
    if job.recipe.quantization_recipe and job.recipe.quantization_recipe.quantized_io:
        for method in methods:
            method.signature = integer_io.strip(programs[method.name], method.signature)
    for name, program in programs.items():
        check_and_keep(job, f"{name}-lowering", "lowering", program, validate=False)
    summary = delegation.summarize(programs.values(), reasons)
    job.context.fallback = summary["fallback"]
    figures = dict(job.ask_owner("describe_program", programs=programs) or {})
    if stage.never_run:
        raise ExportError(
            f"The pass {stage.never_run[0]} runs inside a backend's lowering, and no backend of "
            f"{job.context.recipe} asked for it.",
            "Drop the pass, or use a recipe of the plugin that has it.",
        )
    if recipe.partitioners and not summary["partitions"] and not recipe.may_fall_back:
        job.context.warn("The backend took no operator, so the whole program runs on portable CPU kernels.")
    return Lowered(manager, summary, figures)


def account(manager: EdgeProgramManager) -> Lowered:
    """For a manager that has been changed since it was lowered, or never was."""
    programs = map(manager.exported_program, manager.methods)
    return Lowered(manager, delegation.summarize(programs, delegation.Reasons(has_partitioners=False)), {})


@contextmanager
def _offering(stage: passes.DelegateStage) -> Iterator[None]:
    token = delegate_stage.set(stage)
    try:
        yield
    finally:
        delegate_stage.reset(token)
