"""The first half of the pipeline, kept in memory so that it can be measured again and again."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from etx import _compat
from etx.data.samples import Sample
from etx.errors import UsageError, boundary
from etx.graph import programs
from etx.job.method import Function, Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.selection import Selection
from etx.pipeline import run as pipeline
from etx.program.artifact import ExportResult
from etx.runtime.child import Child
from etx.runtime.program import runner_for, signatures_of
from etx.steps.environment import exporting
from etx.study.switchable import Switchable
from etx.verification.measure import Totals

Accuracy = dict[str, float | None]


def captured(plan: Plan) -> tuple[Plan, list[Method]]:
    """Weights stay in float beside their conversions, so that any module can be switched back."""
    quantization = plan.recipe.quantization_recipe and replace(plan.recipe.quantization_recipe, fold_quantize=False)
    plan = replace(plan, recipe=replace(plan.recipe, quantization_recipe=quantization))
    with exporting(plan.debug):
        methods = pipeline.captured(plan, Recorder(plan.debug, keeps_stages=False))
    if len(methods) > 1 and not methods[0].group.has_sequences:
        raise UsageError(
            "This works on a model of one method, or on one whose samples are sequences of calls.",
            "Give a factory that returns one of them.",
            code="unsupported-model",
        )
    return plan, methods


class Study:
    def __init__(self, plan: Plan, methods: Sequence[Method]) -> None:
        self._plan, self._methods = plan, methods
        self._method = next((item for item in methods if item.name == item.group.model.logits_method), methods[0])
        self.program = programs.copied(self._method.program)

    @functools.cached_property
    def samples(self) -> list[Sample]:
        return Selection(self._plan.request, self._plan.context).for_search(self._method)

    @functools.cached_property
    def _expected(self) -> list[Sequence[torch.Tensor]]:
        reference = self._method.reference()
        with boundary(
            "The float model fails on a sample", "Remove or correct that sample.", UsageError, code="bad-samples"
        ):
            return [reference(sample.tensors) for sample in self.samples]

    @functools.cached_property
    def _graphs(self) -> dict[str, Switchable]:
        return {method.name: self._switchable(method) for method in self._methods}

    def _switchable(self, method: Method) -> Switchable:
        recorder = Recorder(self._plan.debug, keeps_stages=False)
        with exporting(self._plan.debug):
            method = pipeline.rewritten(method, self._plan, recorder)
            converted, module = pipeline.converted(method, self._plan, recorder)
            self._method = converted if method.name == self._method.name else self._method
            module = module or _compat.unlift(method.program)
            with boundary("The quantized graph could not be simulated", code="quantization-failed"):
                return Switchable(module, method.model.module, method.state)

    def modules(self) -> dict[str, dict[str, int]]:
        return {name: dict(counts) for graph in self._graphs.values() for name, counts in graph.modules.items()}

    def accuracy(self, in_float: Collection[str], count: int | None) -> Accuracy:
        return self._scored(self._graphs[self._method.name].function(in_float), count)

    def accuracy_of(self, result: ExportResult) -> Accuracy:
        name = self._method.name
        with Child() as child:
            run = child.load(runner_for(result.manifest), result.buffer, name)
            return self._scored(functools.partial(signatures_of(result.manifest)[name].run, run), None)

    def _scored(self, function: Function, count: int | None) -> Accuracy:
        totals = Totals(self._method, self._plan.floors)
        for sample, expected in zip(self.samples[:count], self._expected, strict=False):
            with boundary("The quantized graph fails in PyTorch", code="quantization-failed"):
                totals.add(sample, expected, function(sample.tensors))
        # A floor also holds for the parts that the whole would hide.
        judged = [*totals.whole, *(part.stats for parts in totals.parts for part in parts if part.is_hidden)]
        return {
            "sqnr_db": min((stats.sqnr_db for stats in judged if stats.elements), default=None),
            "top1_agreement": min((stats.agreement for stats in judged if stats.agreement is not None), default=None),
        }
