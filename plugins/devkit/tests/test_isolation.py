"""When another plugin's bytes change during a conformance run, the report names the plugin that is at fault."""

import os

import pytest

from etx_plugin_devkit import check_conformance

PLAIN = """
@hook
def get_supported_recipes():
    return [etx.RecipeSpec("fp32", "Portable kernels")]

@hook
def create_recipe():
    return etx.ExportRecipe()
"""
LEAK = "import torch; torch.nn.Linear.forward = lambda self, x: x @ self.weight.T; return etx.ExportRecipe()"


@pytest.fixture
def add(install, monkeypatch):
    """``add(prefix, source)`` installs a plugin for new processes too. The first by name is the first witness."""
    return lambda *plugin: monkeypatch.setenv("PYTHONPATH", str(install(*plugin)), prepend=os.pathsep)


def test_a_backend_whose_bytes_differ_is_named_and_the_checked_plugin_is_not_blamed(acme, add):
    acme("backend.py", "compiled.encode()", 'compiled.encode() + str(__import__("time").time_ns()).encode()')
    add("cache", PLAIN)  # A built-in has this name too, and must not be taken for it.
    report = check_conformance("cache", cases=["relu"])
    assert report.passed, report
    assert [case.recipe for case in report.cases] == ["cache/fp32"]
    (note,) = report.notes
    assert note.startswith("acme/fp32 gives different bytes from one export to the next")
    assert "run `etx conformance acme`" in report.to_text()


def test_a_plugin_that_interferes_is_named_whichever_of_the_two_is_checked(add):
    add("acme", PLAIN.replace("return etx.ExportRecipe()", LEAK))
    add("beta", PLAIN)
    guilty = check_conformance("acme", cases=["relu"])
    (broken,) = (clause for clause in guilty.contract if not clause.ok)
    assert "After acme was used, beta/fp32 gave other bytes" in broken.detail
    assert not guilty.notes
    innocent = check_conformance("beta", cases=["relu"])
    assert innocent.passed, innocent
    (note,) = innocent.notes
    assert note.startswith("acme/fp32 changes the bytes of the empty recipe")
