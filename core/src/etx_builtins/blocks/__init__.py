"""Converts a deep model to the Edge dialect quickly, for a recipe that sets ``converts_in_blocks``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import etx

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.job.plan import Plan

ETX_API = 1


@etx.hookimpl
def convert_to_edge(
    programs: Mapping[str, ExportedProgram], partitioners: Sequence[Any], config: Any, plan: Plan
) -> dict[str, ExportedProgram] | None:
    if not (plan.recipe.lowering_recipe and plan.recipe.lowering_recipe.converts_in_blocks):
        return None
    from etx_builtins.blocks import blockwise

    return blockwise.to_edge(programs, partitioners, config, plan.context.keep_on_cpu)
