"""This plugin adapts the kinds of model that ``torch.export`` or ExecuTorch cannot take as they are.

Those are recurrent layers, detectors, ``istft`` with a dynamic length, models in 16-bit floats, TorchScript modules,
and custom operators with a Python body.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from torch.nn import Module

    from etx.job.method import Method
    from etx.job.plan import Plan

ETX_API = 1


@etx.hookimpl
def transform_module(module: Module) -> None:
    from etx_builtins.models import torchscript

    torchscript.restore_parameters(module)


@etx.hookimpl
@contextlib.contextmanager
def tracing_scope() -> Iterator[None]:
    from etx_builtins.models import detectors, istft, recurrent

    with recurrent.for_any_length(), istft.for_any_length(), detectors.for_any_count():
        yield


@etx.hookimpl
def finish_step(step: str, method: Method, plan: Plan) -> Method | None:
    from etx_builtins.models import half, reference

    if step != "trace":
        return None
    return reference.guarded(half.to_float32(method, plan.context) or method)


@etx.hookimpl
def get_capture_rewrites(recipe: etx.ExportRecipe) -> list[etx.CaptureRewrite]:
    from etx_builtins.models import custom_operators, indexing, nms, recurrent, torchscript

    # Indexing comes first, because it must see that its positions come from a suppression.
    fixed = [recurrent.REWRITE, nms.REWRITE, torchscript.REWRITE]
    return [indexing.create_rewrite(), *fixed, custom_operators.create_rewrite(recipe)]


@etx.hookimpl
def create_output_aligners(method: Method) -> list[etx.OutputAligner]:
    from etx_builtins.models import phases
    from etx_builtins.models.box_pairing import BoxAligner
    from etx_builtins.models.detections import detections_of

    boxes = [BoxAligner(method, group) for group in detections_of(method) if group.is_chosen]
    return [*boxes, *phases.aligners_of(method)]
