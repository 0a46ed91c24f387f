"""Recover the graph from before quantization. Comparing it with the model shows faults that rounding would hide."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.export import ExportedProgram

from etx.data.samples import Sample
from etx.errors import RunError, boundary
from etx.job.method import Function, Method
from etx.job.request import Floors
from etx.steps.quantize import weights
from etx.verification import blame
from etx.verification.expectation import run_calls


def in_float(method: Method) -> Method | None:
    """Return the method with only its unquantized graphs, or None if it has none, as when the model came quantized."""
    if (before := method.unquantized) is None:
        return None
    # After training, the method has a different reference and has lost its earlier graphs.
    every = method.stages if method.reference is before.reference else before.stages
    stages = tuple(itertools.takewhile(lambda stage: not has_quantization(stage.program), every))
    # A backend that computes in 16 bits may have narrowed the graph in any pass.
    stages = stages[: len(before.stages) if method.is_quantized else 1]
    return replace(before, program=stages[-1].program, stages=stages) if stages else None


def runnable(method: Method, sample: Sample) -> tuple[Method, Function]:
    """Return the method up to the last stage that PyTorch can run, and that stage's graph as a function.

    A pass may insert operators that only a backend implements.
    """
    for count in range(len(method.stages), 0, -1):
        start = functools.partial(method.stages[count - 1].start, bool(method.state))
        if run_calls(start, [sample]) is not None:
            return replace(method, stages=method.stages[:count]), _with_run_errors(start())
    raise blame.failure(method, f"the captured graph fails on {sample.label}", [sample], lambda start: True)


def _with_run_errors(function: Function) -> Function:
    def run(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with boundary("The graph before quantization fails", kind=RunError, code="wrong-capture"):
            return function(inputs)

    return run


def floors_in_float(usual_db: float, floors: Floors) -> Floors:
    """Return the floors for a float32 graph. The user's ``min_sqnr`` applies only if it is under ``usual_db``."""
    is_lowered = floors.min_sqnr is not None and floors.min_sqnr < usual_db
    return Floors(min_sqnr=floors.min_sqnr if is_lowered else None)


def has_quantization(program: ExportedProgram) -> bool:
    return weights.is_quantized(program) or weights.count(program).quantized > 0
