"""Refuse, before any slow step, a CPU recipe that cannot take a part of a graph."""

from __future__ import annotations

from collections.abc import Sequence

from etx.errors import UsageError
from etx.job.method import Method
from etx.job.plan import Plan
from etx.steps.capture.capture import refuse_dynamic_axes


def check_recipe(plan: Plan, second: Plan) -> None:
    name, lowering = second.context.recipe, second.recipe.lowering_recipe
    if plan.owner and second.owner and plan.owner.plugin.name == second.owner.plugin.name:
        cause = f"it is of the same plugin as {plan.context.recipe}, and would be left nothing that it takes"
    elif not (lowering and lowering.partitioners):
        cause = "it has no backend to delegate to"
    elif second.has_source_transform:
        cause = "it quantizes the layers of a module, and what the first recipe leaves is a graph"
    elif second.will_train:
        cause = "it trains, which needs the whole model"
    else:
        return
    raise UsageError(
        f"{name} cannot be the CPU recipe: {cause}.",
        "Give --cpu-recipe a float or int8 recipe of a backend for the CPU, or drop it. `etx recipes` lists them.",
        code="bad-cpu-recipe",
    )


def check_shapes(methods: Sequence[Method], second: Plan) -> None:
    if second.recipe.lowering_recipe and second.recipe.lowering_recipe.static_shapes:
        for method in methods:
            refuse_dynamic_axes(method.signature, second.context.recipe)
