"""ExecuTorch's own recipes and providers."""

import dataclasses
from pathlib import Path

import pytest
import torch
from executorch import export as theirs
from executorch.backends.xnnpack.recipes.xnnpack_recipe_provider import XNNPACKRecipeProvider
from executorch.backends.xnnpack.recipes.xnnpack_recipe_types import XNNPackRecipeType
from executorch.exir.pass_base import ExportPass

import etx

X = (torch.linspace(-1, 1, 256).reshape(4, 64),)


def test_the_documented_plugin_over_a_provider(install):
    page = (Path(__file__).parents[3] / "docs/new-backend.md").read_text()
    install("bridged", page.partition("## If you have an ExecuTorch recipe provider")[2].split("```")[1])
    recipe = etx.get_recipe("bridged/torchao-int8da-int4w-per-tensor", group_size=64)
    assert recipe.quantization_recipe.ao_quantization_configs[0].ao_base_config.weight_granularity.group_size == 64
    manifest = etx.export(torch.nn.Sequential(torch.nn.Linear(64, 8)), X, recipe).manifest
    assert (manifest["verification"]["status"], manifest["quantization"]["weight_share"]) == ("passed", 1)
    with pytest.raises(etx.UsageError, match="Did you mean fp32"):
        etx.from_provider(XNNPACKRecipeProvider(), "fp23")


def test_an_executorch_recipe_keeps_its_passes_at_their_points():
    seen = []
    recipe = theirs.ExportRecipe.get_recipe(XNNPackRecipeType.PT2E_INT8_STATIC_PER_CHANNEL)
    field = next(
        field.name
        for field in dataclasses.fields(recipe)
        if field.name.endswith(("aten_transform_passes", "pre_edge_transform_passes"))
    )
    setattr(recipe, field, [lambda _, program: seen.append("quantize" in str(program.graph)) or program])
    lowering = recipe.lowering_recipe
    lowering.edge_transform_passes = [lambda _, program: seen.append("edge" in str(program.graph)) or [ExportPass()]]
    lowering.edge_manager_transform_passes = [lambda m: seen.append("call_delegate" in str(m.exported_program().graph))]
    manifest = etx.export(torch.nn.Linear(64, 8), X, recipe, calibration=[X]).manifest
    assert (manifest["recipe"], manifest["backends"], seen) == (recipe.name, ["XnnpackBackend"], [True] * 3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pipeline_stages": [theirs.StageType.TORCH_EXPORT]}, "pipeline_stages"),
        ({"source_transform_in_place": True}, "never changes"),
        ({"quantization_recipe": theirs.QuantizationRecipe(calibration_inputs_fn=list)}, "calibration="),
        ({"quantization_recipe": theirs.QuantizationRecipe(post_convert_passes=[print])}, "post_convert_passes"),
        ({"lowering_recipe": theirs.LoweringRecipe(partitioners={"forward": []})}, "by method"),
    ],
)
def test_a_field_that_cannot_be_carried_over_is_an_error(fields, message):
    with pytest.raises(etx.UsageError, match=message):
        etx.export(torch.nn.ReLU(), X, theirs.ExportRecipe(**fields))
