"""A model that is loaded and traced once, for the simulations of many recipes."""

from __future__ import annotations

from dataclasses import replace

from etx.graph import programs
from etx.job.method import Method, Source
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.request import Request
from etx.steps.capture.capture import capture
from etx.steps.capture.load import load
from etx.steps.control_flow.target import Target


class Captures:
    """It holds the latest model. Nodes that are added to a copy may get other names, so no copy is ever lowered."""

    def __init__(self) -> None:
        self._request: Request | None = None
        self._sources: list[Source] = []
        self._methods: dict[Target, list[Method]] = {}

    def methods(self, plan: Plan, recorder: Recorder) -> list[Method]:
        request = replace(plan.request, recipe=None, options={}, passes=(), skip_passes=())
        if request != self._request:
            self._sources, self._methods = load(plan.request, plan.context, recorder), {}
            self._request = request
        quantization = plan.recipe.quantization_recipe
        if quantization and quantization.ao_quantization_configs:  # These change the model before it is traced.
            return capture(self._sources, plan.recipe, plan.context, recorder)
        target = Target.of(plan.recipe)
        if target not in self._methods:
            self._methods = {target: capture(self._sources, plan.recipe, plan.context, recorder)}
        # A pass may edit weights in place, unless they are borrowed.
        return [
            replace(method, program=programs.copied(method.program, weights=not method.group.is_borrowed))
            for method in self._methods[target]
        ]
