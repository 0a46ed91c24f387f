"""Refuse a request that does not fit a generating model, and a KL budget for a model that does not generate."""

from __future__ import annotations

from collections.abc import Mapping

from etx.errors import UsageError, suggest
from etx.job.request import Request
from etx.spec.records import Model


def check_model(model: Model, request: Request) -> None:
    if model.logits_method is not None:
        _check_generating(model, list(model.module) if isinstance(model.module, Mapping) else ["forward"], request)
    elif request.max_kl is not None:
        raise UsageError(
            "A budget for KL divergence was set, and this model does not generate.",
            "Drop it, or give a hub model a task that generates, such as -M task=text-generation.",
        )


def _check_generating(model: Model, names: list[str], request: Request) -> None:
    if model.logits_method not in names:
        raise UsageError(
            f"logits_method is {model.logits_method}, which is no method.",
            suggest(str(model.logits_method), names),
            code="bad-model",
        )
    if request.input_shapes or request.dynamic_axes:
        raise UsageError(
            "--input and --dynamic do not apply to a model that generates.", "For a hub model, use -M context=N."
        )
    if request.verify and model.builtin_samples is None and model.calibration is None and model.evaluation is None:
        raise UsageError(
            "A model that generates is verified on sequences of calls, and there are none.",
            "Give evaluation= lists of etx.Call: a prompt, and then single steps.",
            code="bad-samples",
        )
