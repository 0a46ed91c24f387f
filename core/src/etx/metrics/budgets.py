"""Hold the user's metrics to their budgets."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from etx.errors import VerificationError
from etx.job.method import Method
from etx.metrics.scores import Scores
from etx.registry.metrics import Metric
from etx.spec.context import Context


def judge_metrics(scores: Scores, data: str, methods: Sequence[Method], context: Context) -> dict[str, Any]:
    """The manifest's ``verification.metrics``. ``data`` names the samples."""
    found = scores.with_intervals()
    for metric in scores.metrics:
        figures = found[metric.name]
        if not (math.isfinite(figures["drop"]) and metric.allows(figures["drop"])):
            raise _missed(metric, figures, data, any(method.is_quantized for method in methods))
        if metric.max_drop is not None and metric.spec.is_share and metric.max_drop >= 1:
            context.warn(
                f"The budget of {metric.name} is {metric.max_drop:g}, which is {metric.max_drop:.0%}. "
                f"For {metric.max_drop:g} in a hundred, give {metric.max_drop / 100:g}.",
                code="loose-budget",
            )
        elif metric.max_drop is not None and not figures["enough_samples"]:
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


def _missed(metric: Metric, figures: Mapping[str, Any], data: str, is_quantized: bool) -> VerificationError:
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
