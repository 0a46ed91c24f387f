"""This module quantizes a method with PT2E, after calibration or training."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etx._compat import torch_compat, torchao_compat
from etx.data.samples import Sample
from etx.errors import boundary
from etx.graph import programs
from etx.job.group import set_state
from etx.job.method import Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.selection import Selection
from etx.program.signature import Axis, packed, resized
from etx.spec.recipe import QuantizationRecipe
from etx.steps.capture import dynamic
from etx.steps.environment import release_memory
from etx.steps.quantize import weights
from etx.steps.quantize.calibrate import CalibrationSamples, calibrate
from etx.steps.quantize.slices import InSlices

_FAILED = ("Quantization failed", "Try a float recipe, or --debug for the traceback.")


def convert(method: Method, plan: Plan, selection: Selection, recorder: Recorder) -> tuple[Method, GraphModule | None]:
    """Return the calibrated method with its quantized module, which is None if PT2E has nothing to do."""
    recipe = plan.recipe.quantization_recipe
    if not recipe or not recipe.quantizers:
        return method, None
    if weights.is_quantized(method.program) and not recipe.ao_quantization_configs:
        plan.context.warn(
            "The model was quantized already, so the recipe's own quantization was not applied.",
            code="already-quantized",
        )
        return method, None
    recorder.progress("Quantizing")
    with boundary(*_FAILED, code="quantization-failed"):
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

        method, module = observe(method, plan, selection, recorder)
        release_memory(method.program)
        if recipe.is_qat:
            return method, convert_pt2e(module, fold_quantize=recipe.fold_quantize)
        with torchao_compat.without_folding_trained_norms(), InSlices():
            return method, convert_pt2e(module, fold_quantize=recipe.fold_quantize)


def observe(method: Method, plan: Plan, selection: Selection, recorder: Recorder) -> tuple[Method, GraphModule]:
    """Return the method with its calibration, and its graph with observers that have seen the samples."""

    def plainly() -> tuple[Method, GraphModule]:
        samples = CalibrationSamples(method, selection)
        module = prepare(method, plan, samples.first, method.precise)
        with keeping_state(module, method):
            return replace(method, calibration=calibrate(module, method, samples, recorder)), module

    arguments = {"method": method, "plan": plan, "recorder": recorder, "samples": selection}
    return plan.plugins.wrap("wrap_calibration", plainly, **arguments)


def adopt(method: Method, module: GraphModule | None, recorder: Recorder) -> Method:
    """Return the method with the graph of ``module``, which ``convert`` gave."""
    method = replace(method, has_layers=weights.count(method.program).has_layers)
    if module is None:
        return method
    with boundary(*_FAILED, code="quantization-failed"):
        return method.record_stage("quantization", _recaptured(module, method), recorder)


def with_simulation(method: Method, recipe: QuantizationRecipe | None) -> Method:
    """Keep a quantized method's graph as its simulation. Call it after the ``quantized`` passes, which may quantize."""
    if weights.is_quantized(method.program) or (recipe and weights.count(method.program).quantized):
        return replace(method, simulation=method.stages[-1].program if method.stages else method.program)
    return method


def prepare(
    method: Method, plan: Plan, samples: Callable[[], Sequence[Sample]], precise: Mapping[str, str]
) -> GraphModule:
    """Return the graph with its observers, which have seen nothing yet. ``precise`` is as in ``Method``."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import ComposableQuantizer

    from etx.steps.quantize.keep_float import KeepFloatQuantizer

    def in_float(module: GraphModule) -> set[Node]:
        return set[Node]().union(
            *plan.plugins.answers("choose_float_nodes", module=module, first_samples=samples, plan=plan)
        )

    recipe = plan.recipe.quantization_recipe or QuantizationRecipe()
    quantizers = list(recipe.quantizers or ())
    quantizer = quantizers[0] if len(quantizers) == 1 else ComposableQuantizer(quantizers)
    quantizer = KeepFloatQuantizer(quantizer, plan.context.keep_float, in_float, precise)
    # Training changes the weights, which the earlier stages share.
    module = torch_compat.unlift(programs.copied(method.program, weights=True) if recipe.is_qat else method.program)
    return (prepare_qat_pt2e if recipe.is_qat else prepare_pt2e)(module, quantizer)


@contextlib.contextmanager
def keeping_state(module: GraphModule, method: Method) -> Iterator[Callable[[], None]]:
    """Put the model's state back after samples have advanced it. The yielded function puts it back earlier."""
    initial = {name: buffer.clone() for name, buffer in module.named_buffers() if name in method.state}
    yield functools.partial(set_state, module, initial)
    set_state(module, initial)


def _recaptured(module: GraphModule, method: Method) -> ExportedProgram:
    example = []
    for spec, tensor in zip(method.signature.inputs, method.example, strict=True):
        # Axes of one name step together, so if one is traced at a larger size than the example's, all are.
        shape = [
            axis.sizes[max(axis.sizes.index(size), 1)] if isinstance(axis, Axis) and len(axis.sizes) > 1 else size
            for axis, size in zip(spec.shape, tensor.shape, strict=True)
        ]
        example.append(packed(resized(tensor, shape)))
    shapes = dynamic.again(method.signature.inputs)
    return torch.export.export(module, tuple(example), dynamic_shapes=shapes, strict=False)
