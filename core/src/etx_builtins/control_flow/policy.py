"""What a recipe asks of control flow."""

from __future__ import annotations

from dataclasses import dataclass

from etx.spec.recipe import ExportRecipe, LoweringRecipe


@dataclass(frozen=True)
class ControlFlowPolicy:
    """No gradient passes through a body, so training has none."""

    unrolls: bool
    will_train: bool

    @classmethod
    def of(cls, recipe: ExportRecipe) -> ControlFlowPolicy:
        lowering = recipe.lowering_recipe or LoweringRecipe()
        will_train = bool(recipe.quantization_recipe and recipe.quantization_recipe.is_qat)
        unrolls = lowering.static_shapes if lowering.unrolls_loops is None else lowering.unrolls_loops
        return cls(unrolls or will_train, will_train)
