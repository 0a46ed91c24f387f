import pytest

import etx

ACME = """
class Options(etx.Options):
    cores: int = 1
    banks: tuple[str, ...] = ()

@hook
def get_supported_recipes():
    return [etx.RecipeSpec(name="fp32", summary="Acme NPU", options=Options, passes=("acme/tidy",), aliases=("npu",))]

@hook
def create_recipe(name, options):
    return etx.ExportRecipe()

@hook
def get_supported_passes():
    return [etx.PassSpec(name="tidy", summary="Nothing", stage="aten")]

@hook
def transform_graph(name, program, context):
    return program
"""


@pytest.fixture
def acme(install):
    """A plugin whose recipe gives portable kernels. ``acme(source)`` adds to it or replaces its hooks."""
    import textwrap

    return lambda source="": install("acme", ACME + textwrap.dedent(source))


@pytest.fixture
def portable():
    """Export with the empty recipe, and give the result and the loaded program."""

    def export(model, inputs=None, **arguments):
        result = etx.export(model, inputs, etx.ExportRecipe(), **arguments)
        return result, etx.Program(result.buffer, result.manifest)

    return export
