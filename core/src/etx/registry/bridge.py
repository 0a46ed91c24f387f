"""Convert ExecuTorch's own recipes to etx's. A field that etx cannot represent is an error, and is never dropped."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from etx.errors import UsageError, suggest
from etx.spec.recipe import ExportRecipe, LoweringRecipe, Mode, QuantizationRecipe
from etx.spec.records import Options

_REMEDIES = {
    "calibration_inputs_fn": "Give the samples as calibration=.",
    "train_fn": "Give the function as train=.",
    "dynamic_batch_size": "Give dynamic_shapes=, with an upper bound.",
    "generate_etrecord": "Set mode to Mode.DEBUG, which keeps one.",
    "source_transform_in_place": "Leave it off: etx never changes the caller's model.",
}


def from_provider(provider: Any, name: str, options: Options | None = None) -> ExportRecipe:
    """Return the recipe ``name`` of an ``executorch.export.BackendRecipeProvider``, for use in ``create_recipe``.

    The name ``fp32`` finds the recipe type ``acme_fp32``. Options that are not None become the provider's arguments.
    """
    prefix = f"{provider.backend_name}_"
    kinds = {kind.value.removeprefix(prefix).replace("_", "-"): kind for kind in provider.get_supported_recipes()}
    kind = kinds.get(name.removeprefix(prefix).replace("_", "-"))
    arguments = {key: value for key, value in options or () if value is not None}
    recipe = kind and provider.create_recipe(kind, **arguments)
    if recipe is None:
        raise UsageError(
            f"{type(provider).__name__} has no recipe {name}.", suggest(name, kinds), code="unknown-recipe"
        )
    return converted(recipe)


def converted(recipe: Any) -> Any:
    """Convert an ExecuTorch recipe to an etx recipe. Any other value is returned unchanged."""
    if not any(
        cls.__name__ == "ExportRecipe" and cls.__module__.startswith("executorch.") for cls in type(recipe).__mro__
    ):
        return recipe
    from executorch.exir.backend.backend_api import validation_disabled

    # ``strict`` is accepted and ignored, because the way in which the model is traced is not part of the program.
    simple = ("name", "mode", "executorch_backend_config", "strict")
    passes = ("aten_transform_passes", "pre_edge_transform_passes")
    _refuse_others(recipe, *simple, *passes, "quantization_recipe", "lowering_recipe")
    result = ExportRecipe(
        name=recipe.name,
        executorch_backend_config=recipe.executorch_backend_config,
        mode=Mode(recipe.mode.value),
        _after_quantization=[item for field in passes for item in getattr(recipe, field, None) or ()],
    )
    if (quantization := recipe.quantization_recipe) is not None:
        result.quantization_recipe = QuantizationRecipe(
            **_refuse_others(quantization, "quantizers", "ao_quantization_configs", "is_qat")
        )
    if (lowering := recipe.lowering_recipe) is not None:
        fields = _refuse_others(
            lowering, "partitioners", "edge_transform_passes", "edge_compile_config", "edge_manager_transform_passes"
        )
        if isinstance(fields["partitioners"], Mapping):
            raise UsageError(
                "The ExecuTorch recipe's partitioners are given by method, which cannot be carried over.",
                "Give one list, or export each method with its own recipe.",
                code="unsupported-recipe",
            )
        result._after_lowering = fields.pop("edge_manager_transform_passes") or ()
        # ExecuTorch's own pipeline disables validation too, and a partitioner that edits the graph relies on that.
        result.lowering_recipe = LoweringRecipe(**fields, scope=lambda context: validation_disabled())
    return result


def _refuse_others(part: Any, *carried: str) -> dict[str, Any]:
    """Return the ``carried`` fields of ``part``. Raise if any other is set, even one that a later release adds."""
    for field in dataclasses.fields(part):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        value = getattr(part, field.name)
        if field.name not in carried and value != default and not (default is None and value in ([], ())):
            raise UsageError(
                f"The ExecuTorch recipe sets {field.name}, which cannot be carried over.",
                _REMEDIES.get(field.name, "Leave it unset, and do that work in a pass, a quantizer or the model."),
                code="unsupported-recipe",
            )
    return {name: getattr(part, name, None) for name in carried}
