"""Branches and loops: ``cond``, ``scan``, ``map``, ``while_loop``, and Python's own on a tensor's value.

Capture cuts out each body, with its weights, and leaves one call in its place. Each later step takes the bodies as
methods of their own, and lowering puts them back as ExecuTorch's ``cond`` and ``scan``. Every hook here runs last, so
that it sees the control flow that other plugins bring in.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager
    from torch.export import ExportedProgram
    from torch.nn import Module

    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.job.recorder import Recorder
    from etx.job.selection import Selection

ETX_API = 1


@etx.hookimpl(trylast=True)
def wrap_tracing(module: Module, proceed: Callable[[], ExportedProgram]) -> ExportedProgram:
    from etx_builtins.control_flow.python import decisions

    return decisions.trace(module, proceed)


@etx.hookimpl(trylast=True)
def get_capture_rewrites(recipe: etx.ExportRecipe) -> list[etx.CaptureRewrite]:
    from etx_builtins.control_flow import number_ranges, rewrites

    return [number_ranges.REWRITE, rewrites.create_rewrite(recipe)]


@etx.hookimpl(trylast=True)
def finish_step(step: str, method: Method, plan: Plan, recorder: Recorder, samples: Selection) -> Method | None:
    from etx.pipeline import run as pipeline
    from etx_builtins.control_flow import bodies, rewrites

    def rewrite(body: Method, own: Selection) -> Method:
        return pipeline.rewrite(body, plan, recorder, own)

    def quantize(body: Method, own: Selection) -> Method:
        return pipeline.quantize(*pipeline.convert(body, plan, recorder, own), plan, recorder, own)

    if step == "trace":
        rewrites.name_modules(method.program)
    elif step in ("rewrite", "quantize"):
        return bodies.through(rewrite if step == "rewrite" else quantize, method, samples)
    return None


@etx.hookimpl(trylast=True)
def finish_lowering(method: Method, manager: EdgeProgramManager, plan: Plan, recorder: Recorder) -> Method:
    from etx_builtins.control_flow import lowering

    return lowering.lower_bodies(manager, method, plan, recorder)


@etx.hookimpl
def create_probe_source(method: Method) -> etx.ProbeSource | None:
    from etx_builtins.control_flow.branches import BranchCoverage

    return BranchCoverage(method) if method.captured else None
