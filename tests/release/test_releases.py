"""Hold this commit to every release that has a record in a folder beside this file."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import etx

HERE = Path(__file__).parent
RECORDS = {path.parent.name: json.loads(path.read_bytes()) for path in sorted(HERE.glob("*/surface.json"))}
surface = types.SimpleNamespace(**runpy.run_path(str(HERE / "surface.py")))
each_release = pytest.mark.parametrize("release", RECORDS)


def stored(pattern):
    return [pytest.param(path, id=f"{path.parent.name}-{path.name}") for path in sorted(HERE.glob(f"*/{pattern}"))]


def test_the_first_release_has_its_record():
    assert "04e5272" in RECORDS
    assert len(stored("*.pte")) >= 5


@each_release
def test_names_hooks_commands_recipes_and_passes(release, cli):
    released = surface.Surface(set(RECORDS[release]["facts"]), RECORDS[release]["required"])
    assert surface.of_installed(lambda command: cli(command, "--json").json).breaks(released) == []


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, more=None, *, c=2: None, False),
        (lambda a, b=1, c=2: None, False),
        (lambda a, renamed=1, *, c=2: None, True),
        (lambda a, more=None, b=1, *, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b=1, *, c=2, more: None, True),
        (lambda a, *, b=1, c=2: None, True),
    ],
)
def test_a_break_in_a_signature_is_seen(later, breaks):
    before, after = surface.Surface(), surface.Surface()
    surface.add_name(before, "f", lambda a, b=1, *, c=2: None)
    surface.add_name(after, "f", later)
    assert bool(after.breaks(before)) == breaks


@pytest.mark.parametrize(
    ("release", "command"), [(release, command) for release in RECORDS for command in RECORDS[release]["json_keys"]]
)
def test_json_keys(release, command, cli):
    shutil.copytree(HERE / release, ".", dirs_exist_ok=True)
    printed = cli(*command.split(), "--json").json
    assert set(RECORDS[release]["json_keys"][command]) - surface.json_keys(printed) == set()
    if command.startswith("batch"):
        assert [(job["path"], job["status"]) for job in printed["jobs"]] == [("digits/small.pte", "passed")]
        passes = {name.partition("/")[2] for name in etx.load("programs/digits/small.pte").manifest["passes"]}
        assert passes & {"fold-scales", "simplify", "gelu"} == {"fold-scales"}


@pytest.mark.parametrize("path", stored("*.pte"))
def test_a_manifest_opens_whole(path, cli):
    assert cli("inspect", path, "--json").json == json.loads(Path(f"{path}.json").read_bytes())
    assert "passed" in cli("inspect", path).out


@pytest.mark.parametrize("path", [item for item in stored("*.npz") if "inputs" not in item.id])
def test_a_program_gives_what_it_gave(path, cli):
    assert cli("run", path.with_suffix(".pte"), "--inputs", path.with_name("inputs.npz"), "-o", "out.npz").code == 0
    expected, actual = np.load(path)["output"], np.load("out.npz")["output"]
    # Another processor may round an int8 step the other way.
    np.testing.assert_allclose(actual, expected, atol=np.ptp(expected) / 100)


@each_release
def test_methods_state_and_nesting(release):
    program = etx.load(HERE / release / "methods.pte")
    pair = {"a": torch.tensor([1.0, 2.0]), "b": torch.arange(3.0)}
    first, second = (program.method("count")(pair, 2) for _ in range(2))
    assert (first["total"].tolist(), second["total"].tolist()) == ([3, 5], [5, 9])
    assert (second["rest"][0].tolist(), second["rest"][1]) == ([0, 2, 4], None)
    assert program.method("rectify")(torch.tensor([-1.0, 1.0])).tolist() == [0, 1]


RELEASED_PLUGINS = """
import importlib, sys
import etx
for recipe in ("xnnpack/int8-static", "arm/ethos-u55-int8", "samsung/preview-a8w8"):
    manifest = etx.export("demo:digits", recipe=recipe, max_samples=8).manifest
    assert manifest["verification"]["status"] == "passed", manifest
    assert manifest["passes"] and manifest["quantization"]["weight_share"] == 1, manifest
    assert importlib.import_module(f"etx_plugin_{recipe.partition('/')[0]}").__file__.startswith(sys.argv[1])
"""


@each_release
def test_released_backends_export_on_this_core(release, tmp_path):
    for wheel in (HERE / release).glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(tmp_path)
    command = [sys.executable, "-c", RELEASED_PLUGINS, str(tmp_path)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
