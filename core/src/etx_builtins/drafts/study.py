"""Keep the first half of the pipeline in memory, so that its result can be measured many times."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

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
from etx.runtime.program import signatures_of
from etx.runtime.runners import runner_for
from etx.steps.environment import exporting
from etx.verification.measure import ErrorTotals
from etx_builtins.drafts import sizes
from etx_builtins.drafts.captures import Captures
from etx_builtins.drafts.floats import FloatWeights
from etx_builtins.drafts.switchable import ConversionOwners, SwitchableGraph
from etx_builtins.generation.samples import has_sequences
from etx_builtins.metrics.outputs import OutputScorer

Accuracy = dict[str, Any]


class _Quantized(NamedTuple):
    graphs: dict[str, SwitchableGraph]
    weight_bytes: int
    changed_by: list[str]


def capture(plan: Plan, recorder: Recorder, shared: Captures | None) -> list[Method]:
    with exporting(plan):
        methods = shared.methods(plan, recorder) if shared else pipeline.capture(plan, recorder)
    if len(methods) > 1 and not has_sequences(methods[0]):
        raise UsageError(
            "This works on a model of one method, or on one whose samples are sequences of calls.",
            "Give a factory that returns one of them.",
            code="unsupported-model",
        )
    return methods


class Study:
    """A captured model that is quantized on demand.

    It runs the same steps as an export, so an export can continue from where it has stopped.
    """

    def __init__(self, plan: Plan, methods: Sequence[Method], recorder: Recorder) -> None:
        self._plan, self._methods, self._recorder = plan, methods, recorder
        self._method = next((item for item in methods if item.name == item.group.model.logits_method), methods[0])
        self.program = programs.copied(self._method.program)
        self._prepared: list[Method] = []
        self._outputs: list[Sequence[torch.Tensor]] = []

    @functools.cached_property
    def samples(self) -> list[Sample]:
        return Selection(self._plan.request, self._plan.context).for_search(self._method)

    @functools.cached_property
    def _reference(self) -> Function:
        return self._method.reference()

    def _expected(self, count: int | None) -> list[Sequence[torch.Tensor]]:
        remedy = "Remove or correct that sample."
        for sample in self.samples[len(self._outputs) : count]:
            with boundary("The float model fails on a sample", remedy, UsageError, code="bad-samples"):
                self._outputs.append(self._reference(sample.tensors))
        return self._outputs

    @functools.cached_property
    def _quantized(self) -> _Quantized:
        with exporting(self._plan):
            methods, graphs = zip(*map(self._quantize_method, self._methods), strict=True)
        self._prepared = list(methods)
        self._method = next(method for method in methods if method.name == self._method.name)
        reports = (report for method in methods for report in method.pass_reports)
        return _Quantized(
            {method.name: graph for method, graph in zip(methods, graphs, strict=True)},
            sizes.weight_bytes(method.program for method in methods),
            list(dict.fromkeys(report.name for report in reports if report.status == "changed")),
        )

    def _quantize_method(self, method: Method) -> tuple[Method, SwitchableGraph]:
        """Quantize the method, and return it with its switchable graph."""
        failure = "The quantized graph could not be simulated"
        method = pipeline.rewrite(method, self._plan, self._recorder)
        with boundary(failure, code="quantization-failed"):
            floats = FloatWeights(method, self._plan.context)
        method, module = pipeline.convert(method, self._plan, self._recorder)
        owners = ConversionOwners(module)
        method = pipeline.quantize(method, module, self._plan, self._recorder)
        with boundary(failure, code="quantization-failed"):
            return method, SwitchableGraph(method.program, floats, owners, method.state)

    def hand_over(self) -> tuple[Plan, list[Method]] | None:
        """Return the plan and the quantized methods, if there are any.

        Lowering edits them, so they are returned only once.
        """
        methods, self._prepared = self._prepared, []
        # This process has already computed with torch, so a fork of it would hang in OpenMP.
        return (replace(self._plan, is_first=False), methods) if methods else None

    @property
    def _graphs(self) -> dict[str, SwitchableGraph]:
        return self._quantized.graphs

    @property
    def weight_bytes(self) -> int:
        return self._quantized.weight_bytes

    @property
    def changed_by(self) -> list[str]:
        return list(self._quantized.changed_by)

    def modules(self) -> dict[str, dict[str, int]]:
        return {name: dict(counts) for graph in self._graphs.values() for name, counts in graph.modules.items()}

    def accuracy(self, in_float: Collection[str], count: int | None) -> Accuracy:
        return self._measure_function(self._graphs[self._method.name].function(in_float), count)

    def accuracy_of(self, result: ExportResult) -> Accuracy:
        name = self._method.name
        with Child() as child:
            run = child.load(runner_for(result.manifest), result.buffer, name)
            return self._measure_function(functools.partial(signatures_of(result.manifest)[name].run, run), None)

    def _measure_function(self, function: Function, count: int | None) -> Accuracy:
        totals = ErrorTotals(self._method, self._plan.floors)
        metrics = self._plan.request.metrics if count is None else ()
        scorer = OutputScorer(self._method, metrics, self._plan.context)
        for sample, expected in zip(self.samples[:count], self._expected(count), strict=False):
            with boundary("The quantized graph fails in PyTorch", code="quantization-failed"):
                totals.add(sample, expected, actual := function(sample.tensors))
            if metrics:
                scorer.add(sample, expected, actual)
        # A floor also applies to each part of an output whose error the whole output would hide.
        judged = [*totals.whole, *(part.stats for parts in totals.parts for part in parts if part.is_hidden)]
        return {
            "sqnr_db": min((stats.sqnr_db for stats in judged if stats.elements), default=None),
            "top1_agreement": min((stats.agreement for stats in judged if stats.agreement is not None), default=None),
            **({"metrics": scorer.figures()} if metrics else {}),
        }
