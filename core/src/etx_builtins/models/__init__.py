"""This plugin adapts the kinds of model that ``torch.export`` or ExecuTorch cannot take as they are.

Those are recurrent layers, detectors, ``istft`` with a dynamic length, and models in 16-bit floats.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from etx.job.method import Method
    from etx.job.plan import Plan

ETX_API = 1


@etx.hookimpl
@contextlib.contextmanager
def tracing_scope() -> Iterator[None]:
    from etx_builtins.models import detectors, istft, recurrent

    with recurrent.for_any_length(), istft.for_any_length(), detectors.for_any_count():
        yield


@etx.hookimpl
def finish_step(step: str, method: Method, plan: Plan) -> Method | None:
    from etx_builtins.models import half

    return half.to_float32(method, plan.context) if step == "trace" else None


@etx.hookimpl
def get_capture_rewrites() -> list[etx.CaptureRewrite]:
    from etx_builtins.models import indexing, nms, recurrent

    # Indexing comes first, because it must see that its positions come from a suppression.
    return [indexing.create_rewrite(), recurrent.REWRITE, nms.REWRITE]


@etx.hookimpl
def create_output_aligners(method: Method) -> list[etx.OutputAligner]:
    from etx_builtins.models.box_pairing import BoxAligner
    from etx_builtins.models.detections import detections_of

    return [BoxAligner(method, group) for group in detections_of(method) if group.is_chosen]
