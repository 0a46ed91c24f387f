"""Derive from a recipe how control flow must be rewritten."""

from __future__ import annotations

from dataclasses import dataclass

from etx.spec.recipe import ExportRecipe, LoweringRecipe


@dataclass(frozen=True)
class ControlFlowPolicy:
    """Whether loops are unrolled, and whether the graph will be trained.

    No gradient passes through a body that was cut out, so training unrolls every loop.
    """

    unrolls: bool
    will_train: bool

    @classmethod
    def of(cls, recipe: ExportRecipe) -> ControlFlowPolicy:
        lowering = recipe.lowering_recipe or LoweringRecipe()
        will_train = bool(recipe.quantization_recipe and recipe.quantization_recipe.is_qat)
        unrolls = lowering.static_shapes if lowering.unrolls_loops is None else lowering.unrolls_loops
        return cls(unrolls or will_train, will_train)
