"""PT2E quantization, after calibration or training."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etx import _compat
from etx.data.samples import Sample
from etx.errors import boundary
from etx.graph import programs
from etx.job.gaps import Gap
from etx.job.group import set_state
from etx.job.method import DYNAMIC, Calibration, Method
from etx.job.recorder import Recorder
from etx.job.selection import Selection
from etx.program.signature import Axis, packed, resized
from etx.spec.context import Context
from etx.spec.recipe import QuantizationRecipe
from etx.steps.capture import dynamic
from etx.steps.capture.load import find_function
from etx.steps.environment import release_memory
from etx.steps.quantize import weights
from etx.steps.quantize.calibrate import CalibrationSamples, calibrate, range_observers
from etx.steps.quantize.clamps import observed_after_clamps
from etx.steps.quantize.slices import InSlices
from etx.steps.quantize.train import train

_FAILED = ("Quantization failed", "Try a float recipe, or --debug for the traceback.")


def convert(
    method: Method,
    recipe: QuantizationRecipe | None,
    selection: Selection,
    training: Callable[[Any], object] | str | None,
    context: Context,
    recorder: Recorder,
) -> tuple[Method, GraphModule | None]:
    """The method with its calibration, and as a quantized module unless the recipe has nothing for PT2E to do."""
    if not recipe or not recipe.quantizers:
        return method, None
    if weights.is_quantized(method.program) and not recipe.ao_quantization_configs:
        context.warn(
            "The model was quantized already, so the recipe's own quantization was not applied.",
            code="already-quantized",
        )
        return method, None
    recorder.progress("Quantizing")
    with boundary(*_FAILED, code="quantization-failed"):
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

        function: Any = find_function(training) if isinstance(training, str) else training
        if recipe.is_qat:
            method, module = _trained(method, recipe, selection, function, context, recorder)
        else:
            method, module = calibrated(method, recipe, selection, context, recorder)
        release_memory(method.program)
        if recipe.is_qat:
            return method, convert_pt2e(module, fold_quantize=recipe.fold_quantize)
        with _compat.without_folding_trained_norms(), InSlices():
            return method, convert_pt2e(module, fold_quantize=recipe.fold_quantize)


def calibrated(
    method: Method, recipe: QuantizationRecipe, selection: Selection, context: Context, recorder: Recorder
) -> tuple[Method, GraphModule]:
    """The graph with observers that have seen the samples. A value that would leave its range gets none."""
    from etx.steps.quantize import unknown_ranges  # It imports torchao.

    precise, unknown = dict(method.precise), dict[str, str]()
    gaps: list[Gap] | None = None
    while True:
        module = prepared(method, recipe, CalibrationSamples(method, selection).first, precise, context)
        if gaps is None:
            gaps = selection.gaps(method) if range_observers(module) else []
        found = unknown_ranges.by_structure(module, gaps)
        if not found.keys() - precise.keys():
            with _keeping_state(module, method), observed_after_clamps(module):
                calibration = _calibration(module, method, selection, recorder)
                found = unknown_ranges.by_trial(module, gaps)
        if not (new := found.keys() - precise.keys()):
            break
        unknown |= {name: found[name] for name in new}
        precise |= dict.fromkeys(new, DYNAMIC)
    reasons = unknown_ranges.report(module, unknown, context)
    calibration = calibration and replace(calibration, probes=[probe for gap in gaps for probe in gap.probes])
    return replace(method, calibration=calibration, unknown_ranges=reasons), module


def _calibration(module: GraphModule, method: Method, selection: Selection, recorder: Recorder) -> Calibration | None:
    restore_assertions = programs.mute_assertions(module) if method.group.generates else lambda: None
    calibration = calibrate(module, method, CalibrationSamples(method, selection), recorder)
    restore_assertions()
    return calibration


def _trained(
    method: Method,
    recipe: QuantizationRecipe,
    selection: Selection,
    function: Callable[[Any], object],
    context: Context,
    recorder: Recorder,
) -> tuple[Method, GraphModule]:
    """If there are samples, training starts from their ranges."""
    if method.model.calibration is not None or method.group.model.calibration is not None:
        method, module = calibrated(method, recipe, selection, context, recorder)
    else:
        module = prepared(method, recipe, lambda: [Sample("the example", method.example)], {}, context)
    with _keeping_state(module, method) as reset_state, observed_after_clamps(module):
        return train(module, method, function, reset_state, context, recorder), module


def adopt(method: Method, module: GraphModule | None, recorder: Recorder) -> Method:
    """The method with the graph of what ``convert`` gave."""
    method = replace(method, has_layers=weights.count(method.program).has_layers)
    if module is None:
        return method
    with boundary(*_FAILED, code="quantization-failed"):
        return method.record_stage("quantization", _recaptured(module, method), recorder)


def with_simulation(method: Method, recipe: QuantizationRecipe | None) -> Method:
    """For after the ``quantized`` passes, one of which may have been the first to quantize anything."""
    if weights.is_quantized(method.program) or (recipe and weights.count(method.program).quantized):
        return replace(method, simulation=method.stages[-1].program if method.stages else method.program)
    return method


def prepared(
    method: Method,
    recipe: QuantizationRecipe,
    samples: Callable[[], Sequence[Sample]],
    precise: Mapping[str, str],
    context: Context,
) -> GraphModule:
    """The graph with its observers, which have seen nothing yet."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import ComposableQuantizer

    from etx.steps.quantize.keep_float import KeepFloatQuantizer
    from etx.steps.quantize.mixed_ranges import in_float

    quantizers = list(recipe.quantizers or ())
    quantizer = quantizers[0] if len(quantizers) == 1 else ComposableQuantizer(quantizers)
    mixed = functools.partial(in_float, samples=samples, integer_outputs=recipe.quantized_io, context=context)
    quantizer = KeepFloatQuantizer(quantizer, context.keep_float, mixed, precise)
    # Training changes the weights, which the earlier stages share.
    module = _compat.unlift(programs.copied(method.program, weights=True) if recipe.is_qat else method.program)
    return (prepare_qat_pt2e if recipe.is_qat else prepare_pt2e)(module, quantizer)


@contextlib.contextmanager
def _keeping_state(module: GraphModule, method: Method) -> Iterator[Callable[[], None]]:
    """Running samples advances the model's state, and the program must start where the model did."""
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
