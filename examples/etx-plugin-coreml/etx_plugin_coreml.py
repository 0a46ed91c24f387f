"""ExecuTorch's Core ML provider as an etx plugin. Off Apple hardware, its programs are unverified."""

import etx

ETX_API = 1


class Grouped(etx.Options):
    group_size: int = 32


@etx.hookimpl
def get_supported_recipes() -> list[etx.RecipeSpec]:
    return [
        etx.RecipeSpec("fp32", "Core ML, float32"),
        etx.RecipeSpec("fp16", "Core ML, float16"),
        etx.RecipeSpec("pt2e-int8-weight-only", "Core ML, int8 weights"),
        etx.RecipeSpec("torchao-int4-weight-only-per-group", "Core ML, int4 weights in groups", Grouped),
    ]


@etx.hookimpl
def create_recipe(name: str, options: etx.Options) -> etx.ExportRecipe:
    from executorch.backends.apple.coreml.recipes.coreml_recipe_provider import CoreMLRecipeProvider

    recipe = etx.from_provider(CoreMLRecipeProvider(), name, options)
    if name == "fp16":
        recipe.min_sqnr = 25  # The graph is float32, so the default floor would be that of float32.
    return recipe
