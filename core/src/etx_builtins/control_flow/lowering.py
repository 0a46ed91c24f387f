"""Lower the bodies of a method's branches and loops, each as a program of its own."""

from __future__ import annotations

from dataclasses import replace

from executorch.exir import EdgeProgramManager

from etx.graph import control_flow
from etx.graph.builder import stays_on_cpu
from etx.job.method import Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.steps.lower.lower import finish, on_the_cpu, to_backends
from etx_builtins.control_flow import _compat, bodies
from etx_builtins.control_flow.attach import attach
from etx_builtins.control_flow.policy import ControlFlowPolicy


def lower_bodies(manager: EdgeProgramManager, method: Method, plan: Plan, recorder: Recorder) -> Method:
    """Lower the bodies of the method's control flow, and attach them to its program in ``manager``."""
    program, reports = manager.exported_program(method.name), list(method.pass_reports)
    for node, flow in control_flow.find_flows(program):
        recipe = plan.recipe
        # An NPU may compute in lower precision than the graph has, so it gets no body that must be exact.
        is_kept = stays_on_cpu(node) or (flow.site.is_exact and ControlFlowPolicy.of(recipe).unrolls)
        own = on_the_cpu(plan) if is_kept else plan
        lowered = []
        for body in flow.bodies:
            given = [bodies.as_method(method, body)]
            partitioned = to_backends(given, own, recorder)
            inner, (done,) = finish(*partitioned, own, recorder)
            lowered.append(inner.exported_program(method.name))
            reports += done.pass_reports
        attach(program, node, flow.site, lowered)
        _compat.collect_named_data(manager, program)
    return replace(method, pass_reports=tuple(reports))
