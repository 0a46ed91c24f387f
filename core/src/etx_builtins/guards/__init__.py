"""Refuses or protects what a traced graph would silently get wrong.

That is state in Python attributes, writes to an input, assumptions about sizes, and the large integers and checks for
NaN that a backend would defeat.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from torch.nn import Module

    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.steps.capture.inputs import Example

ETX_API = 1
_TRACED = "guards/traced"


# It may run the model, so it must be outside what other plugins replace for tracing.
@etx.hookimpl(tryfirst=True)
def tracing_scope(module: Module, model: etx.Model, example: Example) -> contextlib.AbstractContextManager[None]:
    from etx_builtins.guards import python_state

    return python_state.refusing_state(module, model.module, example)


@etx.hookimpl
def finish_step(step: str, method: Method, plan: Plan) -> Method | None:
    from etx_builtins.guards import exact_integers, input_writes, missing_values, shape_guards, training_mode

    if step == "trace":
        training_mode.check(method.model.module, plan.context)
        input_writes.protect(method.program, method.signature.inputs, plan.context)
        # The capture rewrites add their own guards to this program, and may then trace a new one that has none.
        plan.context.state[_TRACED] = method.program
    if step != "capture":
        return None
    exact_integers.keep_exact(method.program, method.example)
    suspects = shape_guards.suspect_sizes(plan.context.state.pop(_TRACED), method.signature.inputs)
    return missing_values.protect_method(dataclasses.replace(method, suspect_sizes=suspects), plan)
