"""An ``etx.toml`` of format 1 may name six shared passes as ``xnnpack/NAME``."""

from pathlib import Path

import pytest

import etx
from etx_plugin_workbench.batch import config

NAMES = ["linears", "simplify", "batch-norm", "gelu", "fold-scales", "first-token"]
OLD, NEW = ([f"{prefix}/{name}" for name in NAMES] for prefix in ("xnnpack", "common"))
PLACES = {
    "the top": '{}\nrecipes = "old/cpu"\nmodels.a.model = "demo:digits"',
    "a model": 'format = 1\nrecipes = "old/cpu"\n[models.a]\nmodel = "demo:digits"\n{}',
    "a recipe at the top": 'models.a.model = "demo:digits"\n[[recipes]]\nname = "old/cpu"\n{}',
    "a model's recipe": 'models.a.model = "demo:digits"\n[[models.a.recipes]]\nname = "old/cpu"\n{}',
}
PLUGIN = f"""
@hook
def get_supported_recipes():
    return [etx.RecipeSpec("cpu", "", passes={tuple(NEW)}), etx.RecipeSpec("bare", "")]

@hook
def create_recipe():
    return etx.ExportRecipe()
"""


def arguments(text):
    Path("etx.toml").write_text(text)
    (job,) = config.read(Path("etx.toml")).jobs
    etx.Draft(job.arguments)
    return job.arguments


@pytest.fixture(autouse=True)
def _recipe(install, cli):
    install("old", PLUGIN)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("key", "flag"), [("passes", "--pass"), ("skip_passes", "--skip-pass")])
def test_each_name_is_renamed_wherever_it_stands(place, key, flag):
    assert arguments(PLACES[place].format(f"{key} = {OLD}"))[3:] == [word for name in NEW for word in (flag, name)]


@pytest.mark.parametrize("value", ["xnnpack/gelu", ["xnnpack/gelu", "common/gelu"]])
def test_a_name_without_a_list_or_beside_its_new_form(value):
    assert arguments(PLACES["the top"].format(f"passes = {value!r}"))[3:] == ["--pass", "common/gelu"]


def test_the_file_runs_whole(cli):
    added, skipped = f'{{ name = "old/bare", passes = {OLD} }}', f'{{ name = "old/cpu", skip_passes = {OLD} }}'
    Path("etx.toml").write_text(f'recipes = [{added}, {skipped}]\nmodels.a.model = "demo:digits"\nmax_samples = 2')
    assert cli("batch", "--json").json["exported"] == 2
    assert [etx.load(f"programs/a/old-{name}.pte").manifest["passes"] for name in ("bare", "cpu")] == [NEW, []]


def test_no_other_pass_is_renamed():
    # The kind of error depends on whether the XNNPACK plugin is installed.
    with pytest.raises(etx.EtxError, match="xnnpack/conv3d"):
        arguments(PLACES["the top"].format('passes = "xnnpack/conv3d"'))
