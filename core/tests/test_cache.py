"""A stale hit is the worst that the cache can do, so each test changes one thing and expects a new export."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

READS = """
import os, pathlib

class Options(etx.Options):
    cores: int = 1
    config: str = ""

@hook
def get_supported_recipes():
    return [etx.RecipeSpec(name, "Acme", Options, ("acme/tidy",)) for name in ("fp32", "other")]

@hook
def transform_graph(name, program, context):
    context.note(pathlib.Path("vendor.cfg").read_text() + os.environ.get("ACME_SDK", ""))
    with open("runs", "a") as log:
        log.write("x")
    return program
"""
FACTORY = """
import torch
from layers import activation

def model():
    layer = torch.nn.Linear(4, 4)
    layer.load_state_dict(torch.load("weights.pt"))
    return torch.nn.Sequential(layer, activation()).eval(), (torch.ones(1, 4),)
"""


def save_model(path="m.pt2"):
    torch.export.save(torch.export.export(nn.Sequential(nn.Linear(4, 4)).eval(), (torch.ones(1, 4),)), path)


@pytest.fixture
def export(acme, cli):
    site = acme(READS)
    Path("vendor.cfg").write_text("one")
    save_model()

    def run(*flags, model="m.pt2"):
        return cli("export", model, "-r", "acme/fp32", "-o", "m.pte", "--json", *flags).json

    run.site = site
    return run


def test_each_flag_is_in_the_key(export):
    first = export("--no-verify")
    assert not first["cached"]
    Path("m.pte").unlink()
    assert export("--no-verify") == first | {"cached": True}
    assert json.loads(Path("m.pte.json").read_text()) | {"cached": False} == first
    for flags in (
        ["-r", "acme/other"],
        ["-O", "cores=2"],
        ["--skip-pass", "acme/tidy"],
        ["--keep-on-cpu", "0"],
        ["--max-samples", "3"],
        ["--no-cache"],
        ["--debug"],
    ):
        assert not export("--no-verify", *flags)["cached"], flags
    assert export()["verification"]["status"] == "passed"
    assert export("--min-sqnr", "70")["verification"]["min_sqnr_db"] == 70


def test_each_file_and_tool_is_in_the_key(export, monkeypatch):
    Path("samples").mkdir()
    np.savez("samples/a.npz", input=np.ones((1, 4)))
    Path("npu.ini").write_text("1")
    plugin, record = export.site / "etx_plugin_acme.py", export.site / "etx_plugin_acme-1.0.dist-info" / "RECORD"

    def same_size_and_time(path, text):
        before = os.stat(path)
        Path(path).write_text(text)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    changes = {
        "nothing yet": lambda: None,
        "the weights": save_model,
        "a sample": lambda: np.savez("samples/a.npz", input=np.zeros((1, 4))),
        "one more sample": lambda: np.savez("samples/b.npz", input=np.ones((1, 4))),
        "a file that an option names": lambda: same_size_and_time("npu.ini", "2"),
        "a file that the plugin reads": lambda: same_size_and_time("vendor.cfg", "two"),
        "a variable that it reads": lambda: monkeypatch.setenv("ACME_SDK", "new"),
        "its source": lambda: plugin.write_text(plugin.read_text() + "# edited"),
        "a reinstall": lambda: record.write_text("other checksums"),
        "another library": lambda: (export.site / "compiler-2.0.dist-info").mkdir(),
    }
    flags = ("--no-verify", "--eval", "samples", "-O", "config=npu.ini")
    for what, change in changes.items():
        change()
        assert [export(*flags)["cached"] for _ in range(2)] == [False, True], what


def test_what_a_factory_imports_and_reads(export):
    Path("factory.py").write_text(FACTORY)
    seen = set()
    for name, is_new in [("ReLU", True), ("Sigmoid", False), ("Sigmoid", True)]:
        Path("layers.py").write_text(f"from torch.nn import {name} as activation")
        sys.modules.pop("layers", None)
        if is_new:
            torch.save(nn.Linear(4, 4).state_dict(), "weights.pt")
        first, second = (export(model="factory.py:model") for _ in range(2))
        assert (first["cached"], second["cached"]) == (False, True)
        seen.add(second["sha256"])
    assert len(seen) == len(Path("runs").read_text()) == 3


def test_samples_that_can_be_read_once_are_not_used_up(export):
    Path("once.py").write_text(
        "import etx, torch\n"
        "def model():\n"
        "    x = (torch.ones(1, 4),)\n"
        "    return etx.Model(torch.nn.ReLU(), x, evaluation=iter([x, x]))"
    )
    for _ in range(2):
        result = export(model="once.py:model")
        assert (result["cached"], result["verification"]["samples"]) == (False, 2)


def test_a_damaged_entry_is_rebuilt(export, cache_folder):
    first = export("--no-verify")
    (entry,) = cache_folder.rglob("*.entry")
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-9] + b"?" + whole[-8:], whole.replace(b"unverified", b"passed")):
        entry.write_bytes(damaged)
        assert export("--no-verify") == first
    assert export("--no-verify")["cached"]


def test_the_limit_and_the_commands(export, cli, cache_folder, monkeypatch):
    export("--no-verify")
    size = cli("cache", "info", "--json").json["bytes"]
    monkeypatch.setenv("ETX_CACHE_SIZE", str(int(size * 2.5)))
    for cores in (2, 1, 3):  # The second is a hit, which makes it recent.
        export("--no-verify", "-O", f"cores={cores}")
    assert cli("cache", "info", "--json").json["entries"] == 2
    assert export("--no-verify")["cached"]
    (mine := cache_folder / "exports" / "notes.txt").write_text("mine")
    assert cli("cache", "clear", "--json").json["entries"] == 2
    assert mine.exists()
    assert not export("--no-verify")["cached"]
    monkeypatch.setenv("ETX_CACHE_SIZE", "1,000")
    cli("cache", "info").assert_error(2, "ETX_CACHE_SIZE")


def test_a_cache_that_cannot_be_written_is_a_warning(export, cli, monkeypatch):
    monkeypatch.setenv("ETX_CACHE_DIR", "m.pt2")
    outcome = cli("export", "m.pt2", "-r", "acme/fp32", "-o", "m.pte", "--no-verify")
    assert outcome.code == 0
    assert "not cached" in outcome.err


def test_eight_at_once_agree_and_only_one_imports_torch(export):
    start = "import atexit, sys, etx.cli; atexit.register(lambda: print('torch' in sys.modules)); etx.cli.main()"
    command = [sys.executable, "-c", start, "export", "m.pt2", "-r", "acme/fp32", "--no-verify"]
    variables = os.environ | {"PYTHONPATH": str(export.site)}
    with_logs = [(Path(f"{n}.log"), [*command, "-o", f"{n}.pte"]) for n in range(8)]
    running = [subprocess.Popen(line, stdout=log.open("w"), env=variables) for log, line in with_logs]
    assert [process.wait() for process in running] == [0] * 8
    assert len({Path(f"{n}.pte").read_bytes() for n in range(8)}) == 1
    assert sorted(log.read_text().split()[-1] for log, _ in with_logs) == ["False"] * 7 + ["True"]
    assert Path("runs").read_text() == "x"


BRANCHING = """
import torch

class Net(torch.nn.Module):
    def forward(self, x):
        return x - 1 if {} else x + 1

def model():
    return Net().eval(), (torch.linspace(-1, 1, 8).reshape(2, 4),)
"""


@pytest.mark.parametrize("condition", ["x.shape[0] == 1", "not torch.compiler.is_exporting() and x.max() > 50"])
def test_a_model_with_the_same_graph_does_not_get_anothers_verdict(export, cli, condition):
    Path("plain.py").write_text(BRANCHING.format("False"))
    Path("branching.py").write_text(BRANCHING.format(condition))
    flags = ("--dynamic", "x:0=1..4")
    assert [export(*flags, model="plain.py:model")["cached"] for _ in range(2)] == [False, True]
    cli("export", "branching.py:model", "-r", "acme/fp32", "-o", "m.pte", *flags).assert_error(3, "captured graph")
