"""Refuse metrics that do not fit the model, and labels that are missing or unknown, before any slow step."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etx.errors import UsageError, boundary
from etx.job.method import Method
from etx.job.recorder import Recorder
from etx.job.request import Request
from etx.job.selection import Selection
from etx.spec.context import Context
from etx.spec.metrics import Labelled
from etx.spec.records import Model
from etx_builtins.generation import generates
from etx_builtins.generation.samples import has_sequences
from etx_builtins.metrics import generated
from etx_builtins.metrics.entries import LABEL_FORMS
from etx_builtins.metrics.outputs import OutputScorer


def check_labels(model: Model, request: Request, first_samples: Mapping[str, Sequence[Any]]) -> None:
    """Refuse missing labels before the model is captured. An iterator's samples can be inspected only at this point."""
    needy = [metric.name for metric in request.metrics if metric.needs_labels]
    if not needy or (isinstance(model.module, Mapping) and model.logits_method is None):
        return
    role = _role(model, request)
    if role and isinstance(getattr(model, role), Iterator):
        if not all(isinstance(sample, Labelled) and sample.labels is not None for sample in first_samples[role]):
            cause = f"{needy[0]} needs labels, and the {role} samples have none."
            raise UsageError(cause, LABEL_FORMS, code="no-labels")


def scored_method(methods: Sequence[Method]) -> Method:
    """Return the method on which the metrics are measured, for a model that does not generate."""
    found = [method for method in methods if method.model.evaluation is not None] if len(methods) > 1 else methods
    if len(found) != 1 or has_sequences(methods[0]):
        raise UsageError(
            "A metric is of one method's own samples, or of a model that generates.",
            "Give evaluation samples for just one of the methods, or set the model's logits_method.",
            code="bad-metric",
        )
    return found[0]


def check_metrics(methods: Sequence[Method], request: Request, context: Context, recorder: Recorder) -> None:
    """Read the samples ahead of the export, and raise an error if a metric cannot be measured on them."""
    recorder.progress("Checking the labels")
    selection, group = Selection(request, context), methods[0].group
    if generates(methods[0]):
        for metric in {generated.kind_of(metric): metric for metric in request.metrics}.values():
            if role := _role(group.model, request):
                found = Selection(request, context, generated.kind_of(metric)).stream(role, methods[0])
                for sequence in _rereadable(found, getattr(group.model, role)):
                    generated.check(group, metric, sequence)
        return
    method = scored_method(methods)
    if role := _role(method.model, request):
        samples = _rereadable(selection.stream(role, method), getattr(method.model, role))
        scorer = OutputScorer(method, request.metrics, context)
        for sample in itertools.islice(samples, 1):
            remedy = "Remove or correct that sample."
            with boundary(f"The float model itself fails on {sample.label}", remedy, UsageError, code="bad-samples"):
                expected = method.reference()(sample.tensors)
            scorer.add(sample, expected, expected)
        for sample in samples:
            scorer.check(sample)


def _role(model: Model, request: Request) -> str | None:
    """Return the role of the samples that verification will use, or None for the built-in samples or the example."""
    role = next((role for role in ("evaluation", "calibration") if getattr(model, role) is not None), None)
    if not role and (needy := [metric.name for metric in request.metrics if metric.needs_labels]):
        raise UsageError(f"{needy[0]} needs samples with labels, and none were given.", LABEL_FORMS, code="no-labels")
    return role


def _rereadable(found: Iterator[Any], source: Any) -> Iterator[Any]:
    """Return the samples that can be read now and again later.

    An iterator has none. Its first sample was already checked when the model was loaded.
    """
    is_stored = isinstance(source, str | os.PathLike | list | tuple)
    return itertools.islice(found, None if is_stored else 0 if isinstance(source, Iterator) else 1)
