"""The first half of the pipeline, kept in memory so that it can be measured again and again."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import torch

from etx import _compat, graphs
from etx.artifact import ExportResult
from etx.data.samples import Sample
from etx.errors import UsageError, boundary
from etx.job import Job
from etx.pipeline import passes, quantize
from etx.pipeline.capture import capture
from etx.pipeline.environment import exporting
from etx.pipeline.load import load
from etx.pipeline.method import Function
from etx.pipeline.switchable import Switchable
from etx.runtime.child import Child
from etx.runtime.program import runner_for, signatures_of
from etx.verification import cases, measure
from etx.verification.metrics import Tally


class Study:
    def __init__(self, job: Job) -> None:
        self._job = job
        with exporting(job):
            self._method, *others = capture(job, load(job))
        if others:
            raise UsageError("This works on a model of one method.", "Give a factory that returns one of them.")
        self.program = graphs.copied(self._method.program)

    @functools.cached_property
    def samples(self) -> list[Sample]:
        return cases.for_searching(self._job, self._method)

    @functools.cached_property
    def _expected(self) -> list[Sequence[torch.Tensor]]:
        reference = self._method.reference()
        with boundary("The float model fails on a sample", "Remove or correct that sample.", UsageError):
            return [reference(sample.tensors) for sample in self.samples]

    @functools.cached_property
    def _graph(self) -> Switchable:
        job, method = self._job, self._method
        with exporting(job):
            passes.run_stage(job, method, "aten")
            module = quantize.convert(job, method, fold=False) or _compat.unlift(method.program)
            with boundary("The quantized graph could not be simulated"):
                return Switchable(module, method.model.module, method.state)

    def modules(self) -> dict[str, dict[str, int]]:
        return {name: dict(counts) for name, counts in self._graph.modules.items()}

    def accuracy(self, in_float: Collection[str], count: int | None) -> dict[str, float | None]:
        return self._scored(self._graph.function(in_float), count)

    def accuracy_of(self, result: ExportResult) -> dict[str, float | None]:
        name = self._method.name
        with Child() as child:
            run = child.load(runner_for(result.manifest), result.buffer, name)
            return self._scored(functools.partial(signatures_of(result.manifest)[name].run, run), None)

    def _scored(self, function: Function, count: int | None) -> dict[str, float | None]:
        method = self._method
        axes = measure.class_axes(self._job, method)
        totals = [Tally()] * len(axes)
        for sample, expected in zip(self.samples[:count], self._expected, strict=False):
            with boundary("The quantized graph fails in PyTorch"):
                totals = measure.added(
                    totals, measure.tallies(method, sample, expected, function(sample.tensors), axes)
                )
        return {
            "sqnr_db": min((tally.sqnr_db for tally in totals if tally.elements), default=None),
            "top1_agreement": min((tally.agreement for tally in totals if tally.agreement is not None), default=None),
        }
