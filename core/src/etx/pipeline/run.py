"""The order of the steps, and what each is given."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from etx.errors import UnavailableError
from etx.job.method import Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.selection import Selection
from etx.pipeline import report
from etx.program.artifact import ExportResult
from etx.runtime import runners
from etx.runtime.child import Child
from etx.spec.records import Runner
from etx.steps.capture.capture import capture_sources
from etx.steps.capture.load import load
from etx.steps.environment import exporting, release_memory
from etx.steps.finish import finish_step
from etx.steps.lower.lower import Lowered, run_lowering, to_backends
from etx.steps.lower.serialize import Serialized, describe, serialize
from etx.steps.passes import run_passes
from etx.steps.quantize import pt2e
from etx.steps.quantize.weights import count
from etx.steps.supplies import float_weights, supplied
from etx.verification.verify import ProgramToVerify, choose_runner, unverified, verify


def run(
    plan: Plan,
    progress: Callable[[str], None] = lambda step: None,
    debug_files: dict[str, bytes] | None = None,
    quantized: list[Method] | None = None,
) -> ExportResult:
    """Run the whole export, or go on from methods that are ``quantized`` already."""
    request = plan.request
    recorder = Recorder(plan.debug, request.verify, progress, {} if debug_files is None else debug_files)
    with exporting(plan), Child(fork=plan.is_first) if request.verify else contextlib.nullcontext() as child:
        named = runners.named(request.runner, request.runner_options, progress)
        methods = quantized or capture(plan, recorder)
        wrap = functools.partial(plan.plugins.wrap, methods=methods, plan=plan, recorder=recorder)

        def build() -> ExportResult:
            if quantized is None:
                quantize_all(methods, plan, recorder)
            return wrap("wrap_lowering", functools.partial(_lower_and_verify, methods, named, child, plan, recorder))

        return wrap("wrap_build", build)


def quantize_all(methods: list[Method], plan: Plan, recorder: Recorder, is_rewritten: bool = False) -> None:
    """Replace each method in the list, so that nothing holds on to its float weights."""
    for index in range(len(methods)):
        methods[index] = methods[index] if is_rewritten else rewrite(methods[index], plan, recorder)
        methods[index] = quantize(*convert(methods[index], plan, recorder), plan, recorder)
        release_memory(methods[index].program)


def _lower_and_verify(
    methods: list[Method], named: Runner | None, child: Child | None, plan: Plan, recorder: Recorder
) -> ExportResult:
    program, quantization = _lower_and_serialize(methods, plan, recorder)
    verification = {"status": "unverified", "note": "Verification was turned off."}
    if child:
        verification = _verify(program, named, child, plan, recorder)
    manifest = report.manifest(plan, program, quantization, verification)
    files = program.lowered.methods[0].group.model.files
    return ExportResult(program.buffer, manifest, recorder.files, files=dict(files))


def _lower_and_serialize(methods: list[Method], plan: Plan, recorder: Recorder) -> tuple[Serialized, dict[str, Any]]:
    """Return the program with the manifest's ``quantization``. The list ``methods`` is emptied, to free memory."""
    recipe, context = plan.recipe, plan.context
    quantization = report.quantization(methods, recipe.quantization_recipe, context)
    weight_count = sum(count(method.program).total for method in methods)
    delegated = lower(methods[:], plan, recorder)
    methods.clear()
    release_memory(delegated.methods[0].program)
    program = describe(serialize(delegated, plan, recorder), plan)
    return program, report.as_stored(quantization, weight_count, program, context)


def _verify(program: Serialized, named: Runner | None, child: Child, plan: Plan, recorder: Recorder) -> dict[str, Any]:
    """Return the manifest's ``verification``. ``named`` is the runner that the user has asked for, if any."""
    context, methods = plan.context, program.lowered.methods
    runner = runners.chosen(named, lambda: choose_runner(plan.owner, program, context), program.buffer)
    for plugin in plan.plugins.implementing("prepare_verification"):
        methods = plugin.call("prepare_verification", methods=methods, plan=plan, recorder=recorder) or methods
    subject = ProgramToVerify(program.buffer, methods, program.lowered.figures.get("checks", ()))
    try:
        return verify(subject, runner, child, plan.floors, plan, recorder)
    except UnavailableError as error:
        if named:
            raise
        return unverified(error, plan.floors, context)


# The tester and drafts take the following steps one at a time.


def capture(plan: Plan, recorder: Recorder) -> list[Method]:
    """Load the model, and trace each of its methods."""
    methods = capture_sources(load(plan, recorder), plan, recorder)
    plan.plugins.answers("check_methods", methods=methods, plan=plan, recorder=recorder)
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
    selection = selection or Selection(plan.request, plan.context)
    method = replace(method, unquantized=method) if recorder.keeps_stages else method
    return pt2e.convert(method, plan, selection, recorder)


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
