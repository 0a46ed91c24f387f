"""Load and trace a model once, and share the result among the simulations of many recipes."""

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

# Two recipes share a capture only if the same plugins implement these hooks.
_HOOKS = ("export_scope", "tracing_scope", "get_capture_rewrites", "finish_step", "create_output_aligners")


class Captures:
    """The most recently loaded model, and its captured methods.

    Each caller gets a copy. Nodes that are added to a copy may get different names than in an export, so a copy is
    never lowered.
    """

    def __init__(self) -> None:
        self._request: Request | None = None
        self._sources: list[MethodSource] = []
        self._methods: dict[Hashable, list[Method]] = {}

    def methods(self, plan: Plan, recorder: Recorder) -> list[Method]:
        """Return the captured methods for ``plan``. The model is loaded or traced again only if the plan needs that."""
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
