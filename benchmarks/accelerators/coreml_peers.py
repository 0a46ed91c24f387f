"""Export with ExecuTorch's own Core ML recipes, as its documentation does and with their default options.

Its int8 recipe is the one through PT2E, since the one through torchao quantizes no convolution. Its int4 recipe has
groups of 32, as etx's has, and quantizes only linears.
"""

from typing import Any

import torch

_RECIPES = {
    "coreml/fp16": "coreml_fp16",
    "coreml/int8": "coreml_pt2e_int8_weight_only",
    "coreml/int4": "coreml_torchao_int4_weight_only_per_group",
}


def export(tool: str, recipe: str, module: torch.nn.Module, calibration: list[tuple[Any, ...]]) -> tuple[bytes, Any]:
    from executorch import export as flows
    from executorch.backends.apple.coreml.recipes import CoreMLRecipeType

    session = flows.export(module, calibration, flows.ExportRecipe.get_recipe(CoreMLRecipeType(_RECIPES[recipe])))
    return session.get_pte_buffer(), session.get_edge_program_manager().exported_program()
