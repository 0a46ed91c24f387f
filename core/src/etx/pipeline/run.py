"""The order of the steps, and what each is given."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from etx.errors import UnavailableError
from etx.job.method import Method, Source
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.selection import Selection
from etx.metrics.check import check_metrics
from etx.pipeline import mending, report
from etx.pipeline.check_data import CheckData
from etx.program.artifact import ExportResult
from etx.runtime import runners
from etx.runtime.child import Child
from etx.spec.context import Context
from etx.spec.records import Runner
from etx.steps.capture.capture import capture_sources
from etx.steps.capture.isolate import watch_parameters
from etx.steps.capture.load import load
from etx.steps.environment import exporting, release_memory
from etx.steps.explain import explaining_ranges, explaining_sizes
from etx.steps.finish import finish_step
from etx.steps.lower.lower import Lowered, run_lowering, to_backends
from etx.steps.lower.serialize import Serialized, describe, serialize
from etx.steps.offload import offload
from etx.steps.passes import run_passes
from etx.steps.quantize import pt2e
from etx.steps.quantize.weights import count
from etx.steps.supplies import float_weights, supplied
from etx.verification.float_graph import with_float_stages
from etx.verification.verify import Subject, choose_runner, unverified, verify


def run(
    plan: Plan,
    progress: Callable[[str], None] = lambda step: None,
    debug_files: dict[str, bytes] | None = None,
    cached: Callable[[Plan, list[Method]], ExportResult | None] | None = None,
    prepared: list[Method] | None = None,
) -> ExportResult:
    """The whole export. ``debug_files`` is filled as it goes, so that the caller has them after a failure too.

    ``prepared`` are methods that ``quantized`` has given already.
    """
    request = plan.request
    recorder = Recorder(plan.debug, request.verify, progress, {} if debug_files is None else debug_files)
    with (
        exporting(plan),
        Child(fork=plan.is_first) if request.verify else contextlib.nullcontext() as child,
    ):
        named = runners.named(request.runner, request.runner_options, progress)
        methods = capture(plan, recorder) if prepared is None else prepared
        if cached and (earlier := cached(plan, methods)):
            return earlier
        checks = CheckData(methods, request)
        check_parameters = watch_parameters([method.model.module for method in methods if method.group.is_borrowed])

        def quantize_all(methods: list[Method], is_rewritten: bool = True) -> None:
            with explaining_sizes(method.program for method in methods):
                for index in range(len(methods)):  # In place, so that nothing holds on to the floats.
                    methods[index] = methods[index] if is_rewritten else rewrite(methods[index], plan, recorder)
                    methods[index] = quantize(*convert(methods[index], plan, recorder), plan, recorder)
                    release_memory(methods[index].program)

        def finish(methods: list[Method]) -> ExportResult:
            program, quantization, offloaded = _serialized(methods, plan, recorder)
            verification = {"status": "unverified", "note": "Verification was turned off."}
            if child:
                with offloaded:
                    check_parameters()
                    verification = _verified(program, named, child, checks, plan, recorder)
            manifest = report.manifest(plan, program, quantization, verification, checks.fields(program))
            files = program.lowered.methods[0].group.model.files
            return ExportResult(program.buffer, manifest, recorder.files, files=dict(files))

        if not prepared:
            quantize_all(methods, is_rewritten=False)
        return mending.finished(methods, quantize_all, finish, plan, recorder)


def _serialized(
    methods: list[Method], plan: Plan, recorder: Recorder
) -> tuple[Serialized, dict[str, Any], contextlib.AbstractContextManager[Any]]:
    """With the manifest's ``quantization``, and the context to verify in. ``methods`` is emptied, to free memory."""
    recipe, context = plan.recipe, plan.context
    unknown_ranges = [reason for method in methods for reason in method.unknown_ranges]
    with explaining_sizes(method.program for method in methods), explaining_ranges(unknown_ranges):
        quantization = report.quantization(methods, recipe.quantization_recipe, context)
        weight_count = sum(count(method.program).total for method in methods)
        offloaded = offload(methods) if methods[0].group.is_borrowed else contextlib.nullcontext()
        delegated = lower(methods[:], plan, recorder)
        methods.clear()
        release_memory(delegated.methods[0].program)
        program = describe(serialize(delegated, recipe.executorch_backend_config, recorder), plan.owner, context)
    return program, report.as_stored(quantization, weight_count, program, context), offloaded


def _verified(
    program: Serialized, named: Runner | None, child: Child, checks: CheckData, plan: Plan, recorder: Recorder
) -> dict[str, Any]:
    """The manifest's ``verification``. If only this export can run the program, ``checks`` gets some answers."""
    context, methods = plan.context, program.lowered.methods
    runner = runners.chosen(named, lambda: choose_runner(plan.owner, program, context), program.buffer)
    if plan.has_source_transform:
        methods = with_float_stages(methods, functools.partial(capture_in_float, methods, plan, recorder))
    subject = Subject(program.buffer, methods, program.lowered.figures.get("checks", ()))
    try:
        section = verify(subject, runner, child, Selection(plan.request, context), plan.floors, context, recorder)
    except UnavailableError as error:
        if named:
            raise
        return unverified(error, plan.floors, context)
    if runner.note and not (named or methods[0].group.generates):
        checks.record_answers(child, runner, program)
    return section


def capture_in_float(methods: Sequence[Method], plan: Plan, recorder: Recorder) -> list[Method]:
    """Capture the same methods again, without the recipe's source transform."""
    shapes = plan.request.input_shapes, plan.request.dynamic_axes
    sources = [Source(item.name, item.model, item.model.dynamic_shapes, *shapes, item.group) for item in methods]
    in_float = replace(plan, recipe=replace(plan.recipe, quantization_recipe=None), context=Context())
    return capture_sources(sources, in_float, replace(recorder, debug=False))


# The tester and drafts take the following steps one at a time.


def capture(plan: Plan, recorder: Recorder) -> list[Method]:
    """Load the model, and trace each of its methods."""
    methods = capture_sources(load(plan.request, plan.context, recorder), plan, recorder)
    check_metrics(methods, plan.request, plan.context, recorder)
    return methods


def rewrite(method: Method, plan: Plan, recorder: Recorder, selection: Selection | None = None) -> Method:
    """Run the ``aten`` passes."""
    selection = selection or Selection(plan.request, plan.context)
    with supplied(method, selection, plan.context, recorder):
        method = run_passes(method, plan.passes_of("aten"), plan.context, recorder, plan.will_train)
    return finish_step("rewrite", method, plan, recorder, selection)


def convert(
    method: Method, plan: Plan, recorder: Recorder, selection: Selection | None = None
) -> tuple[Method, GraphModule | None]:
    """Calibrate or train, and return the module that PT2E has converted, if the recipe quantizes."""
    request, context = plan.request, plan.context
    selection = selection or Selection(request, context)
    method = replace(method, unquantized=method) if recorder.keeps_stages else method
    return pt2e.convert(method, plan.recipe.quantization_recipe, selection, request.train, context, recorder)


def quantize(
    method: Method, module: GraphModule | None, plan: Plan, recorder: Recorder, selection: Selection | None = None
) -> Method:
    """Make the module that ``convert`` gave the method's graph, and run the ``quantized`` passes."""
    selection = selection or Selection(plan.request, plan.context)
    with supplied(method, selection, plan.context, recorder, float_weights(method) if not plan.will_train else ()):
        method = run_passes(pt2e.adopt(method, module, recorder), plan.passes_of("quantized"), plan.context, recorder)
    method = finish_step("quantize", method, plan, recorder, selection)
    return pt2e.with_simulation(method, plan.recipe.quantization_recipe)


def lower(methods: Sequence[Method], plan: Plan, recorder: Recorder, etrecord: bool = False) -> Lowered:
    """Convert to the Edge dialect, and run the ``edge`` passes and the partitioners."""
    return run_lowering(functools.partial(to_backends, methods, plan, recorder, etrecord), plan, recorder)
