"""Run samples through the observers, one at a time, and refuse data that would give useless ranges."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from etx.data import selection
from etx.data.samples import Sample
from etx.errors import UsageError, boundary
from etx.job import Job
from etx.pipeline.method import Method

# With no evaluation samples, this many calibration samples are verified on.
VERIFIED_SAMPLES = 32


def calibrate(job: Job, method: Method, module: GraphModule) -> None:
    observed = _observed_activations(module)
    example = Sample("the example", method.example)
    if not observed:
        _run(module, example)  # Only the weights are observed, and any input shows them.
        return
    data = _data(job, method, example)
    always_zero = set(range(len(method.example)))
    for sample in data:
        job.progress(f"Calibrating, sample {method.calibration_count + 1}")
        _refuse_non_finite(method, sample)
        always_zero = {index for index in always_zero if not sample.tensors[index].any()}
        _run(module, sample)
        method.calibration_count += 1
        is_wanted = method.calibrated_on == "samples" and method.model.evaluation is None
        if is_wanted and len(method.kept_samples) < VERIFIED_SAMPLES:
            method.kept_samples.append(sample)

    # A mask or a token type may well be zero throughout; an input whose range is measured may not.
    placeholders = module.graph.find_nodes(op="placeholder")
    for index in sorted(always_zero):
        if placeholders[index] in observed or len(always_zero) == len(placeholders):
            count = method.calibration_count
            where = sample.label if count == 1 else f"every calibration sample, from sample 0 to sample {count - 1}"
            raise UsageError(
                f"Input {method.signature.inputs[index].name} is all zeros in {where}, so it has no range to measure.",
                "Calibrate on real inputs.",
            )


def _data(job: Job, method: Method, example: Sample) -> Iterable[Sample]:
    model = method.model
    if model.calibration is not None:
        method.calibrated_on = "samples"
        data = selection.stream(job, "calibration", model.calibration, method.signature, model)
        holds_back = model.builtin_samples is not None and model.evaluation is None and job.request.verify
        return selection.holding_back(data, method.held_out, VERIFIED_SAMPLES) if holds_back else data
    method.calibrated_on = "built-in" if model.builtin_samples else "example"
    job.context.warn(
        "There is no calibration data, so activation ranges come from "
        f"{'a few built-in samples' if model.builtin_samples else 'the example alone'} and real inputs may be "
        "clipped. Give real samples with --calibrate or calibration=."
    )
    return selection.builtin(job, method.signature, model) if model.builtin_samples else [example]


def _observed_activations(module: GraphModule) -> set[Node]:
    """The nodes whose range is measured and depends on the inputs."""
    from torchao.quantization.pt2e import FixedQParamsObserver, PlaceholderObserver

    varying, observed = set(), set()
    for node in module.graph.nodes:
        if node.op == "placeholder" or any(source in varying for source in node.all_input_nodes):
            varying.add(node)
            if node.op == "call_module":
                observer = module.get_submodule(node.target)
                fixed = isinstance(observer, PlaceholderObserver | FixedQParamsObserver)
                if hasattr(observer, "calculate_qparams") and not fixed and not getattr(observer, "is_dynamic", False):
                    observed.add(node.args[0])
    return observed


def _refuse_non_finite(method: Method, sample: Sample) -> None:
    for spec, tensor, example in zip(method.signature.inputs, sample.tensors, method.example, strict=True):
        bad = ~tensor.isfinite()
        if tensor.is_floating_point() and example.isneginf().any() and example[example.isfinite()].eq(0).all():
            bad &= ~tensor.isneginf()  # An additive mask.
        if bad.any():
            kind = "NaN" if tensor.isnan().any() else "Inf"
            raise UsageError(f"Input {spec.name} holds {kind} in {sample.label}.", "Remove or correct that sample.")


def _run(module: GraphModule, sample: Sample) -> None:
    remedy = "Check that the float model runs on it and gives finite values."
    with boundary(f"Calibration failed on {sample.label}", remedy, UsageError), torch.no_grad():
        module(*(tensor.clone() for tensor in sample.tensors))
