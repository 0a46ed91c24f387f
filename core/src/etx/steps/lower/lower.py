"""This module converts methods to the Edge dialect, and runs the edge passes and the backends' partitioners."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram

from etx._compat import executorch_compat, executorch_patches
from etx.errors import ExportError, boundary
from etx.graph import control_flow
from etx.graph.builder import stays_on_cpu
from etx.job.method import Method, PassReport
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.spec.context import Context, delegate_stage
from etx.spec.recipe import ExportRecipe, LoweringRecipe
from etx.steps import passes
from etx.steps.finish import in_turn
from etx.steps.lower import delegation
from etx.steps.lower.keep_on_cpu import KeepOnCpuPartitioner

# Runs the edge passes and the partitioners.
Partitioning = Callable[[], tuple[EdgeProgramManager, Sequence[Method]]]


@dataclass(frozen=True)
class Lowered:
    manager: EdgeProgramManager
    delegation: dict[str, Any]
    # After the edge passes, and with the encodings of any integer inputs and outputs.
    methods: Sequence[Method] = ()
    # What the recipe's plugin adds to the manifest.
    figures: Mapping[str, Any] = field(default_factory=dict)
    delegate_reports: Sequence[PassReport] = ()


class EdgeStage(ExportedProgramPassBase):
    """This pass runs all the edge passes, so that ExecuTorch can neither drop nor repeat one of them."""

    def __init__(self, method: Method, items: Sequence[Any], context: Context, recorder: Recorder) -> None:
        self.method = method
        self._items, self._context, self._recorder = items, context, recorder

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        converted = self.method.record_stage("conversion to the Edge dialect", exported_program, self._recorder)
        self.method = passes.run_passes(converted, self._items, self._context, self._recorder)
        return ExportedProgramPassResult(self.method.program, True)


def to_backends(
    methods: Sequence[Method], plan: Plan, recorder: Recorder, etrecord: bool = False
) -> tuple[EdgeProgramManager, list[Method]]:
    """Convert and partition in one step, which lets partitioners keep operators from being decomposed."""
    recipe, edge_passes, context = plan.recipe.lowering_recipe or LoweringRecipe(), plan.passes_of("edge"), plan.context
    partitioners = list(recipe.partitioners or ())
    if context.keep_on_cpu or any(stays_on_cpu(node) for item in methods for node in item.program.graph.nodes):
        partitioners = [KeepOnCpuPartitioner(partitioner, context.keep_on_cpu) for partitioner in partitioners]
    stages = {method.name: EdgeStage(method, edge_passes, context, recorder) for method in methods}
    programs = {method.name: method.program for method in methods}
    config = edge_config(recipe, programs.values())
    constants = methods[0].group.constant_methods
    transforms = {name: [stage] for name, stage in stages.items()} if edge_passes or recorder.debug else None
    arguments = {"programs": programs, "partitioners": partitioners, "config": config, "plan": plan}
    # An ETRecord ties each node to one of the captured graph, which only ExecuTorch's own conversion does.
    if not (recorder.debug or etrecord) and (converted := plan.plugins.first_answer("convert_to_edge", **arguments)):
        manager = EdgeProgramManager(converted, constants or None, config)
        manager = manager.transform(transforms) if transforms else manager
        for name in programs:
            executorch_compat.lift_constant_tensors(manager.exported_program(name))
        for partitioner in partitioners:
            manager = manager.to_backend(partitioner)
    else:
        manager = to_edge_transform_and_lower(
            programs,
            transform_passes=transforms,
            partitioner=partitioners or None,
            constant_methods=constants or None,
            compile_config=config,
            generate_etrecord=recorder.debug or etrecord,
        )
    return manager, [stage.method for stage in stages.values()]


def edge_config(recipe: LoweringRecipe, programs: Iterable[ExportedProgram]) -> Any:
    """Return the Edge configuration, with ExecuTorch's verifier on only if the recipe asks for it.

    The verifier refuses some operators that have kernels. It stays off for a graph that it would fail on, which is one
    with control flow or with a function of sizes, such as their minimum.
    """
    targets = {node.target for program in programs for node in program.graph.nodes}
    would_fail = control_flow.CALL in targets or any(isinstance(target, FunctionType) for target in targets)
    is_asked = recipe.edge_compile_config is not None or recipe.check_ir_validity
    checks = recipe.check_ir_validity if is_asked and not would_fail else False
    return executorch_compat.edge_config(recipe.edge_compile_config, checks)


def run_lowering(partitioning: Partitioning, plan: Plan, recorder: Recorder) -> Lowered:
    """Call ``partitioning`` in the recipe's scope, and record what was delegated and what was not."""
    recipe, owner, context = plan.recipe, plan.owner, plan.context
    recorder.progress("Lowering")
    lowering = recipe.lowering_recipe or LoweringRecipe()
    reasons = delegation.Reasons(bool(lowering.partitioners or lowering.kernel_libraries), context.keep_on_cpu)
    stage = passes.DelegateStage(plan.passes_of("delegate"), context, recorder)
    with (
        boundary(
            "Lowering failed", "Run with --debug for the traceback and the graph of each stage.", code="lowering-failed"
        ),
        executorch_patches.rejections(reasons.add),
        _offering(stage),
        lowering.scope(context) if lowering.scope else nullcontext(),
    ):
        manager, methods = partitioning()
        manager, methods = finish(manager, methods, plan, recorder)
    programs = {method.name: manager.exported_program(method.name) for method in methods}
    for name, program in programs.items():
        recorder.dump(f"{name}-lowering", "lowering", program, validate=False)
    summary = delegation.summarize(programs.values(), reasons, lowering.kernel_libraries)
    context.fallback, context._lines = summary["fallback"], delegation.lines(programs.values())
    figures = dict((owner and owner.ask("describe_program", context, programs=programs)) or {})
    if stage.never_run:
        raise ExportError(
            f"The pass {stage.never_run[0]} runs inside a backend's lowering, and no backend of "
            f"{context.recipe} asked for it.",
            "Drop the pass, or use a recipe of the plugin that has it.",
            code="pass-conflict",
        )
    if lowering.partitioners and not summary["partitions"] and not lowering.may_fall_back:
        context.warn(
            "The backend took no operator, so the whole program runs on portable CPU kernels.", code="nothing-delegated"
        )
    return Lowered(manager, summary, methods, figures, stage.reports)


def finish(
    manager: EdgeProgramManager, methods: Sequence[Method], plan: Plan, recorder: Recorder
) -> tuple[EdgeProgramManager, list[Method]]:
    """Run the passes and the hooks that follow the partitioners."""
    for make_passes in plan.recipe._after_lowering:
        if made := make_passes(manager):
            manager = manager.transform(made)
    for name, run in itertools.product(
        manager.methods, (plan.recipe.lowering_recipe or LoweringRecipe()).cpu_passes or ()
    ):
        executorch_compat.set_program(manager, name, run(manager.exported_program(name), plan.context))
    return manager, [in_turn("finish_lowering", method, plan, manager=manager, recorder=recorder) for method in methods]


def on_the_cpu(plan: Plan) -> Plan:
    """Return the same plan without its partitioners and passes."""
    config = (plan.recipe.lowering_recipe or LoweringRecipe()).edge_compile_config
    return replace(
        plan, recipe=ExportRecipe(lowering_recipe=LoweringRecipe(edge_compile_config=config)), passes=(), cpu_plan=None
    )


def account(manager: EdgeProgramManager) -> Lowered:
    """Record what is delegated in a manager that was changed after lowering, or was never lowered."""
    programs = map(manager.exported_program, manager.methods)
    return Lowered(manager, delegation.summarize(programs, delegation.Reasons(has_partitioners=False)))


@contextmanager
def _offering(stage: passes.DelegateStage) -> Iterator[None]:
    token = delegate_stage.set(stage)
    try:
        yield
    finally:
        delegate_stage.reset(token)
