"""This plugin handles models that generate, whose samples are sequences of calls, or whose methods share state.

It verifies them by playing each sequence on the program and on the float model. It judges a model that generates by
the KL divergence of its logits.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import etx

if TYPE_CHECKING:
    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.job.request import Request

ETX_API = 1


def generates(method: Method) -> bool:
    return method.group.model.logits_method is not None


@etx.hookimpl
def prepare_request(request: Request) -> None:
    if request.max_kl is not None and not 0 <= request.max_kl < math.inf:
        raise etx.UsageError(f"The largest KL divergence is {request.max_kl}.", "Give nats a token, such as 0.1.")


@etx.hookimpl
def export_scope() -> contextlib.AbstractContextManager[None]:
    from etx_builtins.generation import _compat, attention

    return _compat.eager_kernel("llama", "custom_sdpa", attention.custom_sdpa)


@etx.hookimpl
def check_model(model: etx.Model, request: Request) -> None:
    from etx_builtins.generation import check

    check.check_model(model, request)


@etx.hookimpl
def create_sample_source(model: etx.Model, first_samples: Mapping[str, Sequence[Any]]) -> etx.SampleSource | None:
    from etx_builtins.generation.samples import SequenceSource, is_sequence

    holds_calls = any(is_sequence(sample) for first in first_samples.values() for sample in first)
    is_generating = model.logits_method is not None
    return SequenceSource(borrows_weights=is_generating) if is_generating or holds_calls else None


@etx.hookimpl
def finish_step(step: str, method: Method, plan: Plan) -> None:
    from etx_builtins.generation import borrowing

    if step == "capture":
        borrowing.remember(method)
    elif step == "quantize" and plan.request.verify:
        borrowing.check_unchanged(method)


@etx.hookimpl(trylast=True)
def wrap_build(methods: list[Method], plan: Plan, proceed: Callable[[], etx.ExportResult]) -> etx.ExportResult:
    from etx_builtins.generation import offload

    if not methods[0].group.is_borrowed:
        return proceed()
    offload.offload(methods, plan.context)
    with offload.evicting(plan.context):
        return proceed()


@etx.hookimpl
def wrap_lowering(methods: list[Method], plan: Plan, proceed: Callable[[], etx.ExportResult]) -> etx.ExportResult:
    from etx_builtins.generation import offload

    if methods[0].group.is_borrowed:
        offload.offload(methods, plan.context)
    return proceed()


@etx.hookimpl
def finish_lowering(method: Method) -> Method | None:
    # Otherwise the runtime would copy all that an encoder has given, for each token.
    is_decoder = method.name == method.group.model.logits_method and len(method.group.signatures) > 1
    return dataclasses.replace(method, reads_inputs_in_place=True) if is_decoder else None


@etx.hookimpl
def create_verifier(methods: Sequence[Method]) -> etx.Verifier | None:
    from etx_builtins.generation import samples, verifier

    if samples.has_sequences(methods[0]) or methods[0].group.shared or methods[0].group.model.probes:
        return etx.Verifier(verifier.verify, replaces_comparison=generates(methods[0]))
    return None


@etx.hookimpl
def describe_export(methods: Sequence[Method]) -> dict[str, Any]:
    return {"logits_method": methods[0].group.model.logits_method}
