"""The one export that a tester's stages share."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from etx.job import Job, Request, plan
from etx.pipeline import passes
from etx.pipeline.capture import capture
from etx.pipeline.load import load
from etx.pipeline.lower import Lowered
from etx.pipeline.method import Method
from etx.pipeline.serialize import Serialized
from etx.recipe import LoweringRecipe


@dataclass
class Session:
    """``request`` is what the tester was given; ``job`` is planned from it, and stages then adjust its recipe."""

    request: Request
    job: Job
    method: Method | None = None
    # Whether the quantize stage gave a module that PT2E converted, which the export stage must trace.
    is_converted: bool = False
    lowered: Lowered | None = None
    serialized: Serialized | None = None

    def replan(self, **changes: Any) -> None:
        self.job = plan(dataclasses.replace(self.request, **changes))

    def set_recipe(self, **fields: Any) -> None:
        self.job.recipe = dataclasses.replace(self.job.recipe, **fields)

    def set_lowering(self, **fields: Any) -> None:
        """None keeps the recipe's own."""
        given = {key: value for key, value in fields.items() if value is not None}
        if "edge_compile_config" in given:
            given["check_ir_validity"] = None
        lowering = self.job.recipe.lowering_recipe or LoweringRecipe()
        self.set_recipe(lowering_recipe=dataclasses.replace(lowering, **given))

    def capture(self, model: Any, **changes: Any) -> Method:
        self.job.request = dataclasses.replace(self.job.request, model=model, **changes)
        (self.method,) = capture(self.job, load(self.job))
        passes.run_stage(self.job, self.method, "aten")
        return self.method

    def captured(self) -> Method:
        """A replaced export stage has no part in the pipeline, so the method is then captured beside it."""
        if self.method is None:
            self.set_recipe(quantization_recipe=None)
        return self.method or self.capture(self.request.model)
