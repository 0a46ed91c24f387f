"""The workbench on the real backends."""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

DATA = Path(__file__).with_name("data")
OUTLIER = f"{DATA / 'outlier.py'}:model"
slow = pytest.mark.slow


def assert_reproduced(cli, manifest):
    again = cli(*shlex.split(manifest["command"])[1:], "--no-cache", "--json").json
    assert again["sha256"] == manifest["sha256"]


@pytest.mark.parametrize("recipe", ["xnnpack/int8-static", "arm/ethos-u55-int8"])
def test_tune_promotes_only_the_outlier(cli, recipe):
    flags = ("-r", recipe, "--skip-pass", "common/equalize", "--min-sqnr", 25)
    manifest = cli("tune", OUTLIER, *flags, "-o", "t.pte", "--json").json
    assert manifest["keep_float"] == ["4"]
    assert manifest["verification"]["data"] == "held-out"
    assert manifest["verification"]["sqnr_db"] >= 25
    assert hashlib.sha256(Path("t.pte").read_bytes()).hexdigest() == manifest["sha256"]
    assert_reproduced(cli, manifest)


@pytest.mark.parametrize(
    "recipe", ["xnnpack/int8-dynamic", "arm/tosa-int8", pytest.param("xnnpack/int4-grouped", marks=slow)]
)
def test_explain_ranks_the_outlier_first(cli, recipe):
    """Equalization would mend the outlier, so it is skipped in the recipe that has it."""
    flags = ("--skip-pass", "common/equalize") if recipe.startswith("arm/") else ()
    first, *others = cli("explain", OUTLIER, "-r", recipe, *flags, "--json").json["modules"]
    assert (first["name"], len(others)) == ("4", 3)


@slow
def test_tune_needs_no_float_where_a_pass_mends_the_outlier(cli):
    manifest = cli("tune", OUTLIER, "-r", "xnnpack/int8-static", "--min-sqnr", 25, "-o", "t.pte", "--json").json
    assert "keep_float" not in manifest
    assert manifest["pass_results"]["common/equalize"] == "changed"


def test_tune_says_what_it_drops_and_keeps_a_metric(cli):
    recipes = ("-r", "xnnpack/fp32", "-r", "xnnpack/int8-static")
    outcome = cli(
        "tune", "demo:digits", *recipes, "--goal", "size", "--max-drop", "accuracy=0.1", "-o", "t.pte", "--json"
    )
    dropped, winner = outcome.json["candidates"]
    assert (dropped["status"], dropped["bytes"], winner["best"]) == ("dropped", None, True)
    assert "dropped: it would take at least" in outcome.err
    assert outcome.json["verification"]["metrics"]["accuracy"]["drop"] <= 0.1
    assert_reproduced(cli, outcome.json)


@slow
def test_on_arm_16_bits_come_before_float(cli):
    manifest = cli("tune", "demo:digits", "-r", "arm/ethos-u85-int8", "--min-sqnr", 38, "-o", "t.pte", "--json").json
    assert manifest["options"]["int16_modules"]
    assert "keep_float" not in manifest
    assert_reproduced(cli, manifest)


FLEET = """
recipes = ["xnnpack/fp32", "xnnpack/int8-static", "arm/ethos-u55-int8", "samsung/preview-a8w8"]
max_samples = 8
models.digits.model = "demo:digits"
models.outlier = {model = "code/outlier.py:model", keep_float = "4"}
models.saved = {model = "saved.pt2", calibrate = "samples.npz"}
"""


@slow
def test_a_fleet_is_the_same_on_a_cluster_that_loses_a_worker(cli, tmp_path):
    import numpy as np
    import torch
    from distributed import LocalCluster

    Path("code").mkdir()
    shutil.copy(DATA / "outlier.py", "code")
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.ReLU()).eval()
    torch.export.save(torch.export.export(net, (torch.randn(1, 2, 6, 6),)), "saved.pt2")
    np.savez("samples.npz", input=torch.randn(8, 2, 6, 6).numpy())
    Path("etx.toml").write_text(FLEET)
    local = cli("batch", "-o", "local", "--json").json
    assert local["exported"] == 12

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path / "dask")}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        command = [sys.executable, "-m", "etx", "batch", "-o", "remote", "--force", "--json"]
        batch = subprocess.Popen([*command, "--scheduler", cluster.scheduler_address], stdout=subprocess.PIPE)
        victim = psutil.Process(cluster.workers[0].pid)
        while batch.poll() is None and not (len(list(Path("remote").rglob("*.pte"))) >= 3 and victim.children()):
            time.sleep(0.1)
        assert victim.children()[0].cwd() != str(tmp_path)
        victim.kill()
        remote = json.loads(batch.communicate()[0])
    assert batch.returncode == 0
    assert [job["sha256"] for job in remote["jobs"]] == [job["sha256"] for job in local["jobs"]]
    # In a fresh process too, since earlier tests may have added libraries to this one's import path.
    again = subprocess.run([word for word in command if word != "--force"], stdout=subprocess.PIPE, check=True)
    assert json.loads(again.stdout)["unchanged"] == 12
