"""Pretrained models as Arm code, and from a name to an app."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
CORES = ["deploy/cortex-a53", "deploy/cortex-a76", "deploy/armv9"]


@pytest.fixture(autouse=True)
def _tools():
    if missing := [name for name in ("qemu-aarch64", "aarch64-linux-gnu-g++", "cmake") if not shutil.which(name)]:
        pytest.skip(f"needs {' and '.join(missing)}")


@pytest.mark.parametrize(
    ("model", "recipe", "another"),
    [
        ("demo:digits", "int8-static", "timm:resnet18.a1_in1k"),
        ("timm:resnet18.a1_in1k", "int8-static", "timm:resnet50.a1_in1k"),
        ("hf:sentence-transformers/all-MiniLM-L6-v2", "int8-dynamic", "hf:sentence-transformers/all-MiniLM-L12-v2"),
    ],
)
def test_a_model_verifies_on_each_core_and_no_other_does(cli, model, recipe, another):
    exported = cli("export", model, "-r", f"xnnpack/{recipe}", "-o", "m.pte", "--runner", CORES[1], "--json").json
    counts = []
    for core in CORES:
        section = cli("verify", "m.pte", model, "--runner", core, "--json").json
        assert section["sqnr_db"] == pytest.approx(exported["verification"]["sqnr_db"], abs=1)
        counts.append(cli("bench", "m.pte", "--runner", core, "--json").json["instructions"])
    assert counts[0] > counts[1] == cli("bench", "m.pte", "--runner", CORES[1], "--json").json["instructions"]
    assert cli("verify", "m.pte", another).code == 3


def test_the_readme_goes_from_a_name_to_a_tested_app(tmp_path):
    blocks = re.findall(
        r"^```\w*\n(.*?)^```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL | re.MULTILINE
    )
    (script,) = (block for block in blocks if "etx bundle" in block and block.startswith("etx export"))
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
    )
    assert "100% tests passed" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("model", "shape"), [("timm:resnet18.a1_in1k", "1x3x96x96"), ("hf:sentence-transformers/all-MiniLM-L6-v2", "1x24")]
)
def test_float16_on_a_phones_core(cli, model, shape):
    """The inputs are small, because QEMU computes float16 very slowly."""
    export = ("export", model, "--input", shape)
    on_the_host = cli(*export, "-r", "xnnpack/fp16", "-o", "half.pte", "--json").json["verification"]
    assert CORES[1] in on_the_host["note"]
    on_the_phone = cli("verify", "half.pte", model, "--runner", CORES[1], "--json").json
    assert 35 <= on_the_phone["sqnr_db"] < on_the_host["sqnr_db"]
    assert "wider sums" not in on_the_phone["note"]
    assert cli(*export, "-r", "xnnpack/fp32", "-o", "full.pte", "--no-verify").code == 0
    half, full = (cli("bench", name, "--runner", CORES[1], "--json").json for name in ("half.pte", "full.pte"))
    assert half["instructions"] <= 0.65 * full["instructions"]
    assert Path("half.pte").stat().st_size <= 0.52 * Path("full.pte").stat().st_size
