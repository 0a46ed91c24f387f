"""The workbench hands ``--plugin``, and the key ``plugins`` of etx.toml, on to each export."""

import json
from pathlib import Path

import pytest

OBJECTS = """
@hook
def check_methods():
    raise etx.UsageError("The plugin took part.", "Leave it out.")
"""


@pytest.fixture(autouse=True)
def _objector(toy, install):
    install("objector", OBJECTS)


def test_compare_hands_the_flag_on(cli):
    outcome = cli("compare", "models.py:sine", "-r", "toy/cpu", "--plugin", "objector")
    assert "The plugin took part." in outcome.out + outcome.err


def test_a_batch_hands_the_key_on(cli):
    Path("etx.toml").write_text('recipes = "toy/cpu"\nmodels.a = { model = "models.py:sine", plugins = "objector" }')
    assert "The plugin took part." in json.loads(cli("batch", "--json").out)["jobs"][0]["reason"]
