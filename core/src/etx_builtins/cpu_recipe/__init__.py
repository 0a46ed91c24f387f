"""``--cpu-recipe`` gives what the first recipe has left on the CPU to a second one.

After the first recipe's partitioners, each stretch of operators that is left is cut out and traced as a model of its
own. It goes through all of the second recipe, with its passes and its quantizer, and is then put back. So neither
recipe's passes see the other's part.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager

    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.job.recorder import Recorder

ETX_API = 1


@etx.hookimpl
def export_scope(plan: Plan) -> None:
    if plan.cpu_plan:
        from etx_builtins.cpu_recipe import refusals

        refusals.check_recipe(plan, plan.cpu_plan)


@etx.hookimpl
def check_methods(methods: Sequence[Method], plan: Plan) -> None:
    if plan.cpu_plan:
        from etx_builtins.cpu_recipe import refusals

        refusals.check_shapes(methods, plan.cpu_plan)


@etx.hookimpl(trylast=True)
def wrap_lowering(plan: Plan, proceed: Callable[[], etx.ExportResult]) -> etx.ExportResult:
    from etx_builtins.cpu_recipe.account import Account

    account = Account.start(plan)
    return account.added_to(proceed(), plan)


# It runs first, so that the workarounds for portable kernels see only what neither recipe has taken.
@etx.hookimpl(tryfirst=True)
def finish_lowering(method: Method, manager: EdgeProgramManager, plan: Plan, recorder: Recorder) -> Method:
    if plan.cpu_plan:
        from etx_builtins.cpu_recipe import lowering

        return lowering.lower_remainder(method, manager, plan, recorder)
    recipe = plan.recipe.lowering_recipe
    if recipe and recipe.partitioners and recipe.suggests_cpu_recipe:
        from etx_builtins.cpu_recipe.account import Account

        Account.of(plan).add_work(manager.exported_program(method.name))
    return method


@etx.hookimpl(tryfirst=True)
def prepare_verification(methods: Sequence[Method], plan: Plan) -> list[Method] | None:
    """If the CPU recipe has quantized a layer, the first recipe's quantized graph is no longer the program's."""
    import dataclasses

    from etx_builtins.cpu_recipe.account import Account

    if not Account.of(plan).quantized_weights:
        return None
    return [dataclasses.replace(method, simulation=None, was_quantized=True) for method in methods]
