"""``requires-python`` admits only the Pythons on which a distribution's dependencies can be installed."""

import tomllib
from pathlib import Path

from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]


def admitted(folder):
    required = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["requires-python"]
    return set(SpecifierSet(required).filter(f"3.{minor}" for minor in range(8, 20)))


def test_the_arm_plugin_admits_only_the_pythons_that_tosa_tools_has_wheels_for():
    assert admitted(ROOT / "plugins" / "arm") == {"3.11", "3.12", "3.13"}


def test_the_root_project_admits_what_all_of_its_parts_do():
    parts = [ROOT / "core", *(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))]
    assert admitted(ROOT) == set.intersection(*map(admitted, parts))
