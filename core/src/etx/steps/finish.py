"""Give the export's plugins their turn on a method, after one of the steps."""

from __future__ import annotations

from typing import Any

from etx.job.method import Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.selection import Selection


def finish_step(step: str, method: Method, plan: Plan, recorder: Recorder, samples: Selection | None = None) -> Method:
    samples = samples or Selection(plan.request, plan.context)
    return in_turn("finish_step", method, plan, step=step, recorder=recorder, samples=samples)


def in_turn(hook: str, method: Method, plan: Plan, **arguments: Any) -> Method:
    """Call each implementation of ``hook`` with the method that the one before it has returned."""
    for plugin in plan.plugins.implementing(hook):
        result = plugin.call(hook, method=method, plan=plan, **arguments)
        with plugin.blamed(hook):
            if not isinstance(result, Method | None):
                raise TypeError(f"it returned a {type(result).__name__}, and not the method or None")
        method = result or method
    return method
