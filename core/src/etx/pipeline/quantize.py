"""PT2E quantization, after calibration or training."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etx import _compat, graphs
from etx.errors import boundary
from etx.job import Job
from etx.pipeline import dynamic, passes, weights
from etx.pipeline.calibrate import calibrate
from etx.pipeline.environment import release_memory
from etx.pipeline.method import Method
from etx.pipeline.train import train
from etx.signature import Axis, packed, resized

_FAILED = ("Quantization failed", "Try a float recipe, or --debug for the traceback.")


def quantize(job: Job, method: Method) -> None:
    adopt(job, method, convert(job, method))


def convert(job: Job, method: Method, fold: bool = True) -> GraphModule | None:
    """The method as a quantized module, or None if the recipe has nothing for PT2E to do."""
    recipe = job.recipe.quantization_recipe
    if not recipe or not recipe.quantizers:
        return None
    if weights.is_quantized(method.program) and not recipe.ao_quantization_configs:
        job.context.warn("The model was quantized already, so the recipe's own quantization was not applied.")
        return None
    job.progress("Quantizing")
    with boundary(*_FAILED):
        return _converted(job, method, recipe.quantizers, recipe.is_qat, fold and recipe.fold_quantize)


def adopt(job: Job, method: Method, module: GraphModule | None) -> None:
    """Trace the quantized module, if there is one, and run the ``quantized`` passes."""
    method.has_layers = weights.count(method.program).has_layers
    if module is not None:
        with boundary(*_FAILED):
            method.reached(job, "quantization", _recaptured(module, method))
    passes.run_stage(job, method, "quantized")
    # One of those passes may have been the first to quantize anything.
    if weights.is_quantized(method.program) or (
        job.recipe.quantization_recipe and weights.count(method.program).quantized
    ):
        method.simulation = method.stages[-1][1] if method.stages else method.program


def _converted(job: Job, method: Method, quantizers: Sequence[object], is_qat: bool, fold: bool) -> GraphModule:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import ComposableQuantizer

    quantizer = quantizers[0] if len(quantizers) == 1 else ComposableQuantizer(list(quantizers))
    if job.request.keep_float:
        from etx.pipeline.keep_float import Sparing

        quantizer = Sparing(quantizer, job.request.keep_float)
    # Training changes the weights, which the earlier stages share.
    module = _compat.unlift(graphs.copied(method.program, weights=True) if is_qat else method.program)
    module = (prepare_qat_pt2e if is_qat else prepare_pt2e)(module, quantizer)
    reset_state = _state_keeper(module, method)
    if is_qat:
        train(job, method, module, reset_state)
    else:
        calibrate(job, method, module)
    reset_state()
    release_memory(method.program)
    return convert_pt2e(module, fold_quantize=fold)


def _state_keeper(module: GraphModule, method: Method) -> Callable[[], None]:
    """Running samples advances the model's state, and the program must start where the model did."""
    initial = {name: buffer.clone() for name, buffer in module.named_buffers() if name in method.state}

    def reset() -> None:
        for name, value in initial.items():
            module.get_buffer(name).copy_(value)

    return reset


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
