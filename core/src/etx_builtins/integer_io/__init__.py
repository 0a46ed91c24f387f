"""This plugin makes a program take and return integers, for a recipe that sets ``quantized_io``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager

    from etx.job.method import Method
    from etx.job.plan import Plan

ETX_API = 1


@etx.hookimpl(trylast=True)
def finish_lowering(method: Method, manager: EdgeProgramManager, plan: Plan) -> Method | None:
    import dataclasses

    from etx_builtins.integer_io import conversions

    quantization = plan.recipe.quantization_recipe
    if method.is_body or not (quantization and quantization.quantized_io):
        return None
    signature = conversions.strip(manager.exported_program(method.name), method.signature)
    return dataclasses.replace(method, signature=signature)
