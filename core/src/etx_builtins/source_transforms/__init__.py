"""This plugin applies a recipe's torchao configurations, which quantize a module's layers before it is traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from torch.nn import Module

    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.job.recorder import Recorder

ETX_API = 1


@etx.hookimpl
def transform_module(module: Module, plan: Plan, recorder: Recorder) -> None:
    from etx_builtins.source_transforms import transform

    transform.source_transform(module, plan.recipe.quantization_recipe, plan.context, recorder)


@etx.hookimpl(tryfirst=True)
def finish_step(step: str, method: Method, plan: Plan) -> None:
    from torch.export import ExportedProgram

    from etx_builtins.source_transforms import transform

    if step == "trace" and isinstance(method.model.module, ExportedProgram):
        transform.refuse_graph(plan.recipe.quantization_recipe, plan.context)


@etx.hookimpl
def prepare_verification(methods: Sequence[Method], plan: Plan, recorder: Recorder) -> list[Method] | None:
    from etx_builtins.source_transforms import float_stages

    return float_stages.with_float_stages(methods, plan, recorder) if plan.has_source_transform else None
