"""A model that is loaded and traced once, for the simulations of many recipes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from etx.graph import programs
from etx.job.method import Method, MethodSource
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.request import Request
from etx.steps.capture.capture import capture_sources
from etx.steps.capture.load import load
from etx_builtins.control_flow.policy import ControlFlowPolicy

# Two recipes share a capture only if the same plugins have these hooks.
_HOOKS = ("export_scope", "tracing_scope", "get_capture_rewrites", "finish_step", "create_output_aligners")


class Captures:
    """It holds the latest model. Nodes that are added to a copy may get other names, so no copy is ever lowered."""

    def __init__(self) -> None:
        self._request: Request | None = None
        self._sources: list[MethodSource] = []
        self._methods: dict[Hashable, list[Method]] = {}

    def methods(self, plan: Plan, recorder: Recorder) -> list[Method]:
        request = replace(plan.request, recipe=None, options={}, passes=(), skip_passes=())
        if request != self._request:
            self._sources, self._methods = load(plan, recorder), {}
            self._request = request
        quantization = plan.recipe.quantization_recipe
        if quantization and quantization.ao_quantization_configs:  # These change the model before it is traced.
            return capture_sources(self._sources, plan, recorder)
        target = (
            ControlFlowPolicy.of(plan.recipe),
            *(plugin.name for hook in _HOOKS for plugin in plan.plugins.implementing(hook)),
        )
        if target not in self._methods:
            self._methods = {target: capture_sources(self._sources, plan, recorder)}
        # A pass may edit weights in place, unless they are borrowed.
        return [
            replace(method, program=programs.copied(method.program, weights=not method.group.is_borrowed))
            for method in self._methods[target]
        ]
