"""A vendor's plugin that was written for a release is installed, and works on this commit's core."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
EXPORT = "export acme:tiny -M width=6 -r acme/fp32 -o a.pte --json"


@pytest.fixture(params=[*RELEASES, None], ids=lambda path: path.name if path else "as the next release would record it")
def plugin(request, tmp_path, monkeypatch):
    if not request.param:
        monkeypatch.syspath_prepend(Path(__file__).parent)
        record = importlib.import_module("record")
        record.write_plugin(tmp_path, {f"hook {hook}" for hook in record.VENDOR_FILES.values()})
    return (request.param or tmp_path) / "etx-plugin-acme"


@pytest.fixture
def etx_command(plugin, tmp_path):
    """Install the plugin with pip, and return a function that runs ``etx`` with it in a new process."""
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", plugin], check=True
    )
    import_path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))

    def run(line):
        command, variables = [sys.executable, "-m", "etx", *line.split()], os.environ | {"PYTHONPATH": import_path}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout

    return run


def test_its_scheme_recipe_pass_simulator_command_metric_and_runner(plugin, etx_command):
    assert etx_command("acme-check acme/fp32") == "Acme can export with acme/fp32.\n"

    # The option leaves the linear layer, whose weight has 18 elements, on the CPU. The ReLU is still delegated.
    manifest = json.loads(etx_command(f"{EXPORT} -O max_elements=10"))
    assert (manifest["verification"]["status"], manifest["verification"]["runner"]) == ("passed", "acme-simulator")
    assert manifest["source"]["id"] == "tiny"
    assert manifest["methods"]["forward"]["inputs"][0]["shape"] == [2, 6]
    assert manifest["delegation"]["partitions"] == 1
    assert "a tensor has more than 10 elements" in str(manifest["delegation"]["fallback"])
    assert manifest["pass_results"]["acme/tidy"] == "changed"

    if plugin.parent.name != "04e5272":  # The first release had no hooks for metrics or named runners.
        found = json.loads(etx_command(f"{EXPORT} --metric acme/largest-error --runner acme/board -R slot=3"))
        assert (found["verification"]["status"], found["verification"]["runner"]) == ("passed", "acme/board")
        assert "slot 3" in found["verification"]["note"]
        assert 0 <= found["verification"]["metrics"]["acme/largest-error"]["program"] < 1e-5
