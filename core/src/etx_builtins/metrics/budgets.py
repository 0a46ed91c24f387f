"""Hold the user's metrics to their budgets."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from etx.errors import UsageError, VerificationError
from etx.job.method import Method
from etx.program import summary
from etx.spec.context import Context
from etx_builtins.metrics.resolve import Metric
from etx_builtins.metrics.scores import Scores

_ONE_CLASS = "all the samples are of one class"


def judge_metrics(scores: Scores, data: str, methods: Sequence[Method], context: Context) -> dict[str, Any]:
    """Raise an error if a metric misses its budget, and otherwise return the manifest's ``verification.metrics``.

    ``data`` says which kind of samples were scored.
    """
    found = scores.with_intervals()
    for metric in scores.metrics:
        figures = found[metric.name]
        is_one_class = len(scores.classes_seen) == 1 and metric.spec.takes == "classes"
        reason = _ONE_CLASS if is_one_class else scores.chance[metric.name].reason(figures["float"])
        figures["at_chance"] = reason is not None
        if reason and metric.max_drop is not None:
            raise _at_chance_error(metric, figures, reason)
        if reason and not is_one_class:
            context.note(f"{metric.name} says little of the program: {reason}.")
        _refuse_unmissable(metric, figures["float"])
        if not (math.isfinite(figures["drop"]) and metric.allows(figures["drop"])):
            raise _over_budget_error(metric, figures, data, any(method.is_quantized for method in methods))
        if metric.max_drop is not None and not figures["enough_samples"]:
            span = figures["drop_interval"]
            reach = f" The drop may be up to {span[1]:.3g}." if span and not metric.allows(span[1]) else ""
            context.warn(
                f"There are too few samples ({figures['samples']}) to tell whether {metric.name} keeps its budget of "
                f"{metric.max_drop:g} on others.{reach} Give more with --eval and --max-samples.",
                code="too-few-samples",
            )
    if len(scores.classes_seen) == 1:
        context.warn(
            "All the samples that were scored are of one class. Mix the classes, or raise --max-samples.",
            code="too-few-samples",
        )
    if data == "calibration":
        context.note("The metrics are of the first few calibration samples. Give others with --eval.")
    return found


def _at_chance_error(metric: Metric, figures: Mapping[str, Any], reason: str) -> UsageError:
    remedy = (
        "Check that the labels are these samples' own, that classes are counted from 0 in the model's order, and that "
        "the samples are prepared as the model expects. If all of that is so, give more samples."
    )
    return UsageError(
        f"The budget of {metric.name} would hold for a wrong program too: {reason}. "
        f"The float model has {figures['float']:.4g} on {summary.count(figures['samples'], 'sample')}.",
        "Mix the classes, or raise --max-samples." if reason == _ONE_CLASS else remedy,
        code="at-chance",
    )


def _refuse_unmissable(metric: Metric, of_float: float) -> None:
    """Raise an error if the budget is so large that a program with a score of 0 would keep it."""
    if metric.is_from_0_to_1 and metric.higher_is_better and metric.max_drop and metric.allows(of_float):
        raise UsageError(
            f"No program could miss the budget of {metric.name}: it is {metric.max_drop:g}, "
            f"and the float model has only {of_float:.4g} to lose.",
            "Check the labels, or give a smaller budget.",
            code="loose-budget",
        )


def _over_budget_error(metric: Metric, figures: Mapping[str, Any], data: str, is_quantized: bool) -> VerificationError:
    cause = (
        f"Verification failed: {metric.name} is {figures['program']:.4g}, and in float {figures['float']:.4g}, "
        f"on {figures['samples']} {data} sample{'s' * (figures['samples'] > 1)}."
    )
    if metric.max_drop is not None:
        cause += f" That is worse by {figures['drop']:.3g}, and the budget is {metric.max_drop:g}."
    remedy = "Use a more precise recipe, its options or --keep-float, or raise --max-drop."
    if metric.higher_is_better is None:
        remedy += f" A change either way counts, until you set {metric.name}.higher_is_better to True or False."
    if figures["drop_interval"] and metric.max_drop is not None and metric.allows(figures["drop_interval"][0]):
        remedy += " There are too few samples to tell it from chance: more may pass."
    error = VerificationError(cause, remedy, code="over-budget")
    error.is_quantization_loss = is_quantized
    return error
