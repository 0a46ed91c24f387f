"""A session holds the export that a tester's stages share."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from etx.job.method import Method
from etx.job.plan import Plan, make_plan
from etx.job.recorder import Recorder
from etx.job.request import Request
from etx.pipeline import run as pipeline
from etx.spec.recipe import LoweringRecipe
from etx.steps.lower.lower import Lowered
from etx.steps.lower.serialize import Serialized


@dataclass
class Session:
    """The state of a tester's export. ``plan`` is made from the tester's ``request``, and stages adjust its recipe."""

    request: Request
    plan: Plan
    method: Method | None = None
    # This is true if the quantize stage returned a module that PT2E converted, which the export stage must trace.
    is_converted: bool = False
    lowered: Lowered | None = None
    serialized: Serialized | None = None

    @property
    def recorder(self) -> Recorder:
        return Recorder(self.plan.debug, keeps_stages=False)

    def replan(self, **changes: Any) -> None:
        self.plan = make_plan(dataclasses.replace(self.request, **changes))

    def set_recipe(self, **fields: Any) -> None:
        self.plan = dataclasses.replace(self.plan, recipe=dataclasses.replace(self.plan.recipe, **fields))

    def set_request(self, **fields: Any) -> None:
        self.plan = dataclasses.replace(self.plan, request=dataclasses.replace(self.plan.request, **fields))

    def set_lowering(self, **fields: Any) -> None:
        """Override fields of the lowering recipe. A field that is given as None keeps the recipe's value."""
        given = {key: value for key, value in fields.items() if value is not None}
        if "edge_compile_config" in given:
            given["check_ir_validity"] = None
        lowering = self.plan.recipe.lowering_recipe or LoweringRecipe()
        self.set_recipe(lowering_recipe=dataclasses.replace(lowering, **given))

    def capture(self, model: Any, **changes: Any) -> Method:
        self.set_request(model=model, **changes)
        (method,) = pipeline.capture(self.plan, self.recorder)
        self.method = pipeline.rewrite(method, self.plan, self.recorder)
        return self.method

    def captured(self) -> Method:
        """Return the captured method. If a custom export stage bypassed the pipeline, capture the method now."""
        if self.method is None:
            self.set_recipe(quantization_recipe=None)
        return self.method or self.capture(self.request.model)
