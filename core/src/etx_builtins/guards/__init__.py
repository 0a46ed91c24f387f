"""Refuses or protects what a traced graph would silently get wrong.

That is state in Python attributes, writes to an input, and checks for NaN that a backend would defeat.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from torch.nn import Module

    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.steps.capture.inputs import Example

ETX_API = 1


# It may run the model, so it must be outside what other plugins replace for tracing.
@etx.hookimpl(tryfirst=True)
def tracing_scope(module: Module, model: etx.Model, example: Example) -> contextlib.AbstractContextManager[None]:
    from etx_builtins.guards import python_state

    return python_state.refusing_state(module, model.module, example)


@etx.hookimpl
def finish_step(step: str, method: Method, plan: Plan) -> Method | None:
    from etx_builtins.guards import input_writes, missing_values

    if step == "trace":
        input_writes.protect(method.program, method.signature.inputs, plan.context)
    return missing_values.protect_method(method, plan) if step == "capture" else None
