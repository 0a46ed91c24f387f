"""The metrics of tasks, such as accuracy, word error rate and mAP, with their labels and their budgets.

The built-in metrics are offered through the same hooks as any plugin's, and their names have no prefix.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

import etx
from etx_builtins.generation import generates

if TYPE_CHECKING:
    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.job.recorder import Recorder
    from etx.job.request import Floors, Request

ETX_API = 1


@etx.hookimpl
def get_supported_metrics() -> list[etx.MetricSpec]:
    return [
        etx.MetricSpec("accuracy", "The share of right classes", "classes", is_share=True, is_mean=True),
        etx.MetricSpec(
            "top5", "The share with the right class among the best five", "classes", is_share=True, is_mean=True
        ),
        etx.MetricSpec("f1", "F1 of the second of two classes, or the mean over more", "classes", is_share=True),
        etx.MetricSpec(
            "wer", "Word error rate, without case or punctuation", "text", higher_is_better=False, is_share=True
        ),
        etx.MetricSpec("perplexity", "Of a language model, on each next token", "tokens", higher_is_better=False),
        etx.MetricSpec("cosine", "Mean cosine similarity to the float model's output", "vectors", is_mean=True),
        etx.MetricSpec("map", "COCO's mean average precision of a detector's boxes", "boxes"),
    ]


@etx.hookimpl
def compute_metric(name: str, predictions: Any, labels: Any) -> float:
    from etx_builtins.metrics import formulas

    return formulas.compute(name, predictions, labels)


@etx.hookimpl
def get_commands() -> list[click.Command]:
    from etx_builtins.metrics import command

    return [command.metrics]


@etx.hookimpl
def prepare_request(request: Request) -> Request:
    from etx_builtins.metrics import resolve

    metrics = resolve.resolve(request.metrics, request.max_drop)
    return dataclasses.replace(request, metrics=metrics, max_drop={}, scored_as=resolve.scored_as(metrics))


@etx.hookimpl
def export_scope(plan: Plan) -> None:
    """Import the user's own metrics now, so that a mistake in one shows before the model is loaded."""
    for metric in plan.request.metrics:
        metric.load()


@etx.hookimpl
def check_model(model: etx.Model, request: Request, first_samples: Mapping[str, Sequence[Any]]) -> None:
    if request.metrics:
        from etx_builtins.metrics import check

        check.check_labels(model, request, first_samples)


@etx.hookimpl
def check_methods(methods: Sequence[Method], plan: Plan, recorder: Recorder) -> None:
    if plan.request.metrics:
        from etx_builtins.metrics import check

        check.check_metrics(methods, plan.request, plan.context, recorder)


@etx.hookimpl
def create_scorer(method: Method, methods: Sequence[Method], floors: Floors, context: etx.Context) -> etx.Scorer | None:
    if not floors.metrics:
        return None
    from etx_builtins.metrics import check, outputs

    return (
        outputs.OutputScorer(method, floors.metrics, context)
        if method.name == check.scored_method(methods).name
        else None
    )


# Text is scored only once the program has passed its other checks.
@etx.hookimpl(trylast=True)
def create_verifier(methods: Sequence[Method], floors: Floors) -> etx.Verifier | None:
    if not (floors.metrics and generates(methods[0])):
        return None
    from etx_builtins.metrics import generated

    return etx.Verifier(generated.verify)
