"""Run samples through the observers, one at a time, and refuse data that would give useless ranges."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.fx import GraphModule, Node

from etx.data.samples import Sample
from etx.errors import UsageError, boundary
from etx.graph import nan_checks
from etx.graph.nodes import reached
from etx.job.group import set_state
from etx.job.method import Calibration, Method
from etx.job.recorder import Recorder
from etx.job.selection import VERIFIED_SAMPLES, Selection

_FIRST_SAMPLES = 4


class CalibrationSamples:
    """A method's calibration samples. They are read once and on demand, and the first few can be previewed."""

    def __init__(self, method: Method, selection: Selection) -> None:
        self._method, self._selection = method, selection
        self.held_out: list[Sample] = []

    @functools.cached_property
    def _opened(self) -> tuple[str, list[Sample], Iterator[Sample]]:
        source, data = self._selection.for_calibration(self._method, self.held_out)
        # NaN and Inf are allowed in a body's inputs, which the model computes, and in inputs that the model checks.
        exempt = [self._method.is_body or is_checked for is_checked in nan_checks.checked_inputs(self._method.program)]
        checked = (_refuse_non_finite(self._method, sample, exempt) for sample in data)
        return source, list(itertools.islice(checked, _FIRST_SAMPLES)), checked

    def first(self) -> list[Sample]:
        return self._opened[1]

    def read(self) -> tuple[str, Iterator[Sample]]:
        """Return the manifest's name for the source of the samples, and an iterator over all of them."""
        return self._opened[0], itertools.chain(*self._opened[1:])


def calibrate(
    module: GraphModule, method: Method, samples: CalibrationSamples, recorder: Recorder
) -> Calibration | None:
    """Run the samples through the observers, and describe the data. Return None if no range depends on the inputs."""
    if not range_observers(module):
        if method.is_body:  # Its example may be the other side's, and invalid here. So only the constants are run.
            torch.fx.Interpreter(module).run(initial_env=dict.fromkeys(_varying(module)), enable_io_processing=False)
        else:
            _run(module, Sample("the example", method.example))  # Only weights are observed, so any input will do.
        return None
    count, first = 0, list[Sample]()
    source, data = samples.read()
    always_zero = set(range(0 if method.is_body else len(method.example)))
    for count, sample in enumerate(data, 1):
        recorder.progress(f"Calibrating, sample {count}")
        always_zero = {index for index in always_zero if not sample.tensors[index].any()}
        _run(module, sample)
        if source == "samples" and method.model.evaluation is None and len(first) < VERIFIED_SAMPLES:
            first.append(sample)

    # One input, such as a mask or a state, may well be all zeros. It is an error only if every input is.
    if always_zero and len(always_zero) == len(method.example):
        where = sample.label if count == 1 else f"every calibration sample, from sample 0 to sample {count - 1}"
        raise UsageError(
            f"Input {method.signature.inputs[0].name} is all zeros in {where}, so it has no range to measure.",
            "Calibrate on real inputs.",
            code="bad-samples",
        )
    return Calibration(source, count, first, samples.held_out)


def range_observers(module: GraphModule) -> list[Node]:
    """Return the observers that measure a range which depends on the inputs."""
    from torchao.quantization.pt2e import FixedQParamsObserver, PlaceholderObserver

    found = {n: module.get_submodule(str(n.target)) for n in sorted(_varying(module)) if n.op == "call_module"}
    found = {n: x for n, x in found.items() if hasattr(x, "calculate_qparams") and not getattr(x, "is_dynamic", False)}
    return [n for n, observer in found.items() if not isinstance(observer, PlaceholderObserver | FixedQParamsObserver)]


def _varying(module: GraphModule) -> set[Node]:
    return reached(module.graph.find_nodes(op="placeholder"), lambda node: node.users)


def _refuse_non_finite(method: Method, sample: Sample, exempt: Sequence[bool]) -> Sample:
    inputs = zip(method.signature.inputs, sample.tensors, method.example, exempt, strict=True)
    for spec, tensor, example, _ in (item for item in inputs if not item[-1]):
        bad = ~tensor.isfinite()
        if tensor.is_floating_point() and example.isneginf().any() and example[example.isfinite()].eq(0).all():
            bad &= ~tensor.isneginf()  # The input is an additive mask.
        if bad.any():
            kind = "NaN" if tensor.isnan().any() else "Inf"
            raise UsageError(
                f"Input {spec.name} holds {kind} in {sample.label}.",
                "Remove or correct that sample.",
                code="bad-samples",
            )
    return sample


def _run(module: GraphModule, sample: Sample) -> None:
    remedy = "Check that the float model runs on it and gives finite values."
    with boundary(f"Calibration failed on {sample.label}", remedy, UsageError, code="bad-samples"), torch.no_grad():
        set_state(module, sample.state)
        module(*(tensor.clone() for tensor in sample.tensors))
