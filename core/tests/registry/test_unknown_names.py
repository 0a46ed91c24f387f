"""An error never names a distribution that it has only guessed, since an index may have a stranger's of that name."""

import re

import pytest

EXPORT = ("export", "demo:digits", "-o", "a.pte", "-r")
ACME = """
@hook
def get_supported_recipes():
    return [etx.RecipeSpec("fp32", "Acme")]

@hook
def create_recipe():
    return etx.ExportRecipe()
"""


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ((*EXPORT, "qnn/int8"), 4),
        ((*EXPORT, "qnn_fp16"), 4),
        ((*EXPORT, "webgpu/fp32"), 4),
        ((*EXPORT, "nonsense/x"), 4),
        ((*EXPORT, "acme/fp32", "--pass", "nonsense/x"), 4),
        ((*EXPORT, "acme/fp32", "--cpu-recipe", "nonsense/x"), 4),
        ((*EXPORT, "acme/fp32", "--runner", "nonsense/x"), 4),
        ((*EXPORT, "acme/fp32", "--plugin", "nonsense"), 4),
        ((*EXPORT, "acme/fp32", "--metric", "nonsense/x"), 2),
        (("export", "nonsense:x", "-o", "a.pte", "-r", "acme/fp32"), 2),
        (("recipes", "nonsense/x"), 4),
        (("runners", "nonsense/x"), 4),
        (("nonsense",), 2),
    ],
)
def test_an_unknown_name_suggests_no_distribution(cli, install, arguments, code):
    install("acme", ACME)
    outcome = cli(*arguments)
    outcome.assert_error(code)
    assert re.search("qnn|webgpu|nonsense", outcome.err)
    assert not re.search(r"etx.plugin-|pip install|needs a plugin", outcome.err)
