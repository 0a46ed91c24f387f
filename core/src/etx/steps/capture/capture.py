"""This module traces each method once, into a flat program in eval mode."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.export import Dim, ExportedProgram

from etx._compat import torch_compat, torch_patches
from etx.data.samples import split_call
from etx.errors import ExportError, UsageError, boundary, chain
from etx.graph import control_flow, module_globs, programs
from etx.job.method import Function, Method, MethodSource
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.program import structure
from etx.program.signature import Axis, Signature, TensorSpec, dtype_name, made_up
from etx.spec.context import Context
from etx.steps.capture import dynamic, flatten, inputs, modes, shared_layers, shared_state
from etx.steps.capture.inputs import Example
from etx.steps.capture.isolate import copy_for_inference
from etx.steps.capture.rewrites import rewrite
from etx.steps.explain import fixed_size
from etx.steps.finish import finish_step

# How the outputs are nested, and their names.
Returns = tuple[structure.Structure, list[str]]
# Traces the module with these dynamic axes.
Export = Callable[[Example, dynamic.Dims], ExportedProgram]


class _Traced(NamedTuple):
    """This is one traced method. If the model was a graph, ``reference`` is None and eval mode is yet to be set."""

    program: ExportedProgram
    signature: Signature
    example: list[torch.Tensor]
    reference: Callable[[], Function] | None


def capture_sources(sources: Sequence[MethodSource], plan: Plan, recorder: Recorder) -> list[Method]:
    """Trace every method, and find what the methods have in common."""
    methods, recipe, context = [], plan.recipe, plan.context
    for source in sources:
        if isinstance(source.model.module, ExportedProgram):
            traced = _from_program(source)
        else:
            traced = _from_module(source, plan, recorder)
        if recipe.lowering_recipe and recipe.lowering_recipe.static_shapes:
            refuse_dynamic_axes(traced.signature, context.recipe)
        methods.append(_prepare(source, traced, plan, recorder))
    group = replace(
        sources[0].group,
        signatures={method.name: method.signature for method in methods},
        references={method.name: method.reference for method in methods},
        shared=shared_state.find(methods),
        sharing_layers=shared_layers.find(methods),
    )
    if group.shared:
        context.note("The methods share state. An app must load them with share_memory_arenas, all before any call.")
    for index, method in enumerate(methods):
        method = shared_state.mark_as_state(replace(method, group=group), list(group.shared.get(method.name, ())))
        aligners = itertools.chain(*plan.plugins.answers("create_output_aligners", method=method))
        methods[index] = replace(method, aligners=tuple(aligners)).record_stage("capture", method.program, recorder)
    nodes = [node for method in methods for node in control_flow.all_calls(method.program)]
    module_globs.check_globs("--keep-float", context.keep_float, nodes)
    module_globs.check_globs("--keep-on-cpu", context.keep_on_cpu, nodes)
    return methods


def _from_module(source: MethodSource, plan: Plan, recorder: Recorder) -> _Traced:
    original, context = source.model.module, plan.context
    linked = source.model.same_shape
    example = inputs.check_example(original, source.model.example_inputs, source.input_shapes, linked)
    dims = dynamic.requested(example, source.dynamic_shapes, source.dynamic_axes)
    dims = {(other, axis): dim for (name, axis), dim in dims.items() if name in linked for other in linked} | dims
    module = copy_for_inference(original, share_parameters=source.group.is_borrowed)
    is_graph = isinstance(original, torch.fx.GraphModule)
    plan.plugins.answers("transform_module", module=module, plan=plan, recorder=recorder)
    recorder.progress("Capturing the graph")

    returned: list[Returns] = []

    def flatten_output(_module: torch.nn.Module, _args: Any, output: Any) -> tuple[torch.Tensor, ...]:
        tensors: dict[str, torch.Tensor] = {}
        returned.append((structure.flatten(output, "", tensors), list(tensors)))
        return tuple(tensors.values())

    module.register_forward_hook(flatten_output)
    reference = functools.partial(float_model, original, example)

    def export(resized: Example, dims: dynamic.Dims) -> ExportedProgram:
        with _tracing(plan, module=module, model=source.model, example=example):
            return plan.plugins.wrap("wrap_tracing", lambda: _exported(module, resized, dims), module=module)

    trace = functools.partial(_trace, export, example, returned=returned)
    try:
        program, specs = trace(dims)
    except ExportError as error:
        with boundary(
            "The model fails on its example inputs", "Correct the model or the example.", UsageError, code="bad-example"
        ):
            reference()(list(example.tensors.values()))
        wider = dynamic.extend_to_equal_axes(example, dims)
        if len(wider) == len(dims):
            raise
        try:
            program, specs = trace(wider)
        except ExportError:
            raise error from error.__cause__
        added = ", ".join(f"axis {axis} of {name}" for name, axis in wider if (name, axis) not in dims)
        context.note(f"Also dynamic, to match the other inputs: {added}.")
        dims = wider
    if not all(spec.fits(tensor.shape) for spec, tensor in zip(specs, example.tensors.values(), strict=True)):
        example = dynamic.resize_for_tracing(example, dims)
    signature = _signature(program, specs, example, *returned[-1])
    return _Traced(program, signature, list(example.tensors.values()), None if is_graph else reference)


def _trace(
    export: Export, example: Example, dims: dynamic.Dims, returned: list[Returns]
) -> tuple[ExportedProgram, tuple[TensorSpec, ...]]:
    example = dynamic.resize_for_tracing(example, dims)
    remedy = "Make that code traceable by torch.export: no Python branch, loop or conversion on a tensor's values."
    with boundary("The model could not be captured", remedy, code="capture-failed"):
        try:
            program = export(example, dims)
        except (RuntimeError, ValueError) as error:
            if (reason := torch_compat.violated_constraint(chain(error))) is None:
                raise
            line, instead = _where_fixed(export, example, dims) or ("", "")
            reason = f"it fixes an axis at the example's size ({line})." if line else reason[:400]
            raise ExportError(
                f"The model's code does not allow the dynamic shapes: {reason}",
                instead or "Narrow the range, make the axis static, or give axes that must be equal the same Dim.",
                code="bad-dynamic-shapes",
            ) from error
        if not returned:  # torch interprets a graph module, and calls none of its hooks.
            returned.append(flatten.output_structure(program))
        program = flatten.flatten(program)
    return program, dynamic.traced_inputs(program, list(example.tensors), dims)


def _where_fixed(export: Export, example: Example, dims: dynamic.Dims) -> Any:
    """Find the line that fixes a dynamic axis, by tracing again with axes that may turn out static."""
    with contextlib.suppress(RuntimeError, ValueError):
        return fixed_size(torch_compat.place_that_fixed(export(example, dict.fromkeys(dims, Dim.AUTO))))
    return None


def _exported(module: torch.nn.Module, example: Example, dims: dynamic.Dims) -> ExportedProgram:
    """Call ``torch.export``. If it refuses a guard on a named Dim, try unnamed ones, since etx checks guards itself."""

    def export(dims: dynamic.Dims) -> ExportedProgram:
        shapes = dynamic.torch_shapes(example, dims)
        return torch.export.export(module, example.args, example.kwargs, dynamic_shapes=shapes, strict=False)

    try:
        return export(dims)
    except (RuntimeError, ValueError) as error:
        if torch_compat.violated_constraint(chain(error)) is not None and (unnamed := dynamic.without_names(dims)):
            with contextlib.suppress(RuntimeError, ValueError):
                if dynamic.has_distinct_symbols(program := export(unnamed), example, dims):
                    return program
        raise


@contextlib.contextmanager
def _tracing(plan: Plan, **arguments: Any) -> Iterator[None]:
    with (
        plan.plugins.scope("tracing_scope", **arguments),
        torch.set_grad_enabled(plan.will_train),
        torch_patches.recording_innermost_lines(),
        torch_patches.without_printing_graphs(),
        torch_patches.without_fast_paths(),
    ):
        yield


def float_model(original: torch.nn.Module, example: Example) -> Function:
    """Make a fresh copy of the user's model that takes and returns flat lists of tensors."""
    module = copy_for_inference(original, share_parameters=True)

    def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = example.call_with([tensor.clone() for tensor in tensors])
        outputs: dict[str, torch.Tensor] = {}
        with torch.no_grad(), torch_patches.without_fast_paths():
            structure.flatten(module(*args, **kwargs), "", outputs)
        return [output.clone() for output in outputs.values()]

    run.module = module  # type: ignore[attr-defined]
    return run


def _from_program(source: MethodSource) -> _Traced:
    if source.dynamic_shapes is not None or source.dynamic_axes or source.input_shapes:
        raise UsageError(
            "The shapes of an exported program were fixed when it was traced.",
            "Give dynamic_shapes to torch.export.export, or give etx the module.",
            code="bad-dynamic-shapes",
        )
    original = source.model.module
    with boundary("The exported program could not be read", code="capture-failed"):
        call, returns = flatten.expected_call(original), flatten.output_structure(original)
        program = flatten.flatten(programs.copied(original, weights=True))
    specs = dynamic.traced_inputs(program, list(call.tensors), {})
    signature = _signature(program, specs, call, *returns)
    if source.model.example_inputs is not None:
        example = signature.bind(*split_call(source.model.example_inputs))
    elif original.example_inputs:
        example = signature.bind(*original.example_inputs)
    else:
        example = [made_up(spec, seed) for seed, spec in enumerate(specs)]
    return _Traced(program, signature, signature.check(example), None)


def _signature(
    program: ExportedProgram,
    specs: tuple[TensorSpec, ...],
    call: Example,
    returns: structure.Structure,
    names: list[str],
) -> Signature:
    outputs = tuple(
        TensorSpec(
            "output" if not name else f"output_{name}" if name[0].isdigit() else name,
            dtype_name(node.meta["val"].dtype),
            tuple(size if isinstance(size, int) else None for size in node.meta["val"].shape),
        )
        for name, node in zip(names, programs.user_outputs(program), strict=True)
    )
    return Signature(specs, outputs, call.parameters, returns)


def refuse_dynamic_axes(signature: Signature, recipe: str) -> None:
    if varying := [spec.name for spec in signature.inputs if any(isinstance(axis, Axis) for axis in spec.shape)]:
        raise UsageError(
            f"Input {varying[0]} has a dynamic axis, and {recipe} has only fixed shapes.",
            "Export without dynamic shapes: pad the input, or export one method for each size.",
            code="static-shapes-only",
        )


def _prepare(source: MethodSource, traced: _Traced, plan: Plan, recorder: Recorder) -> Method:
    """Take a traced graph through the rewrites that every recipe needs."""
    program, signature, example, reference = traced
    with boundary("The captured graph could not be prepared", code="capture-failed"):
        if reference is None:
            in_training = modes.to_eval(program.graph_module)
            warn_of_training(plan.context, [module_globs.module_name(node) for node in in_training])
            reference = functools.partial(programs.eager, programs.copied(program, weights=True))
        method = Method(
            name=source.name,
            model=source.model,
            signature=signature,
            program=program,
            example=example,
            reference=reference,
            group=source.group,
        )
        method = finish_step("trace", method, plan, recorder)
        rewrites = itertools.chain(*plan.plugins.answers("get_capture_rewrites", recipe=plan.recipe))
        rewritten, flows = rewrite(method.program, list(rewrites))
        method = replace(method, program=rewritten, control_flow=tuple(flows))
        method = finish_step("capture", method, plan, recorder)
    return replace(
        method,
        state=frozenset(method.program.graph_signature.buffers_to_mutate.values()),
        captured=programs.copied(method.program) if method.control_flow else None,
    )


def warn_of_training(context: Context, names: list[str]) -> None:
    if names:
        where = names[0] or "(model)"
        context.warn(
            f"The model is in training mode (at {where}); it was exported as in eval mode. Call model.eval().",
            code="training-mode",
        )
