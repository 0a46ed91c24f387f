"""``etx export`` and ``etx doctor``: results, errors and exit codes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from etx.registry import versions

MODELS = """import torch

class Net(torch.nn.Module):
    def forward(self, x, ids=None):
        print("a debugging line")
        return x * 2 if ids is None else x + ids

class WithNumpy(torch.nn.Module):
    def forward(self, x):
        return x / x.numpy().std()

def bare():
    return Net()

def raises():
    raise KeyError("no checkpoint")

def with_numpy():
    return WithNumpy(), (torch.ones(2),)

def misfit():
    return torch.nn.Linear(3, 3), (torch.ones(2),)

def nothing():
    return None
"""


@pytest.fixture
def export(acme, cli):
    acme()
    Path("nets.py").write_text(MODELS)
    return lambda model, *flags: cli("export", model, "-r", "acme/fp32", "-o", "a.pte", *flags)


@pytest.mark.parametrize(
    ("model", "flags", "code", "words"),
    [
        ("gone.py:model", (), 2, ["gone.py does not exist"]),
        ("gone.pt2", (), 2, ["gone.pt2 does not exist"]),
        ("nets.py", (), 2, ["nets.py:model"]),
        ("nets.py:bar", (), 2, ["Did you mean bare?"]),
        ("nets.py:raises", (), 2, ["no checkpoint", "nets.py, line 16"]),
        ("nets.py:with_numpy", (), 1, ["could not be captured", "nets.py, line 10"]),
        ("nets.py:misfit", (), 2, ["fails on its example inputs"]),
        ("nets.py:nothing", (), 2, ["NoneType"]),
        ("nets.py:bare", (), 2, ["--input"]),
        ("nets.py:bare", ("--input", "1xx3"), 2, ["not a shape"]),
        ("nets.py:bare", ("--input", "4", "--dynamic", "x:0=1.."), 2, ["no upper bound"]),
        ("nets.py:bare", ("--input", "4", "--dynamic", "x:3=1..4"), 2, ["no axis 3"]),
        ("demo:digit", (), 2, ["demo:digits"]),
        ("demo:digits", ("--eval", "gone.npz"), 2, ["gone.npz"]),
        ("demo:digits", ("--min-agreement", "95"), 2, ["from 0 to 1"]),
        ("demo:digits", ("--min-sqnr", "190"), 3, ["floor 190 dB"]),
    ],
)
def test_an_error_is_short_and_leaves_the_old_file(export, model, flags, code, words):
    Path("a.pte").write_bytes(b"old")
    export(model, *flags).assert_error(code, *words)
    assert Path("a.pte").read_bytes() == b"old"
    assert not Path("a.pte.json").exists()


def test_a_corrupt_pt2_file(export):
    Path("m.pt2").write_bytes(b"PK not a model")
    export("m.pt2").assert_error(2, "m.pt2 could not be loaded")


def test_inputs_and_dynamic_axes_from_flags(export, tmp_path):
    np.savez("eval.npz", x=np.ones((3, 1, 5)), ids=np.ones((3, 1, 5), np.int32))
    flags = ("--input", "1x4", "--input", "ids=1x4:int64", "--dynamic", "x:1=1..16", "--eval", tmp_path / "eval.npz")
    manifest = export("nets:bare", *flags, "--json").json
    assert manifest.pop("cached") is False
    assert manifest == json.loads(Path("a.pte.json").read_text())
    assert [item["shape"][1]["max"] for item in manifest["methods"]["forward"]["inputs"]] == [16, 16]
    assert manifest["verification"]["samples"] == 3
    assert str(tmp_path) not in json.dumps(manifest)


def command(*arguments):
    return [sys.executable, "-m", "etx", "export", *arguments, "-r", "acme/fp32", "-o", "out/a.pte"]


def test_a_real_process_prints_a_short_summary_and_no_noise(acme, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(acme())}
    done = subprocess.run(command("demo:digits"), cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "passed on 200 evaluation samples" in done.stdout
    assert len(done.stdout.splitlines()) <= 5
    assert all(line.endswith("...") for line in done.stderr.splitlines())


def test_ctrl_c_leaves_no_child_and_no_file(acme, tmp_path):
    site = acme("""
        def load(program, method):
            import pathlib, subprocess
            sleeper = subprocess.Popen(["sleep", "600"])
            pathlib.Path("started").touch()
            sleeper.wait()

        @hook
        def create_runner():
            return etx.Runner("slow", load)
    """)
    environment = os.environ | {"PYTHONPATH": str(site)}
    process = subprocess.Popen(command("demo:digits"), cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True)
    while not (tmp_path / "started").exists():
        assert process.poll() is None
        time.sleep(0.1)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].endswith("Interrupted.\n")
    assert process.returncode == 130
    assert len(children) >= 2
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=2)[1])
    assert not (tmp_path / "out").exists()


def test_doctor_loads_the_runtime(cli):
    checks = {check["name"]: check for check in cli("doctor", "--json").json}
    assert all(checks[name]["ok"] for name in ("executorch", "torch", "torchao", "runtime"))


def test_libraries_that_do_not_go_together_are_refused_before_they_load(export, cli, monkeypatch):
    monkeypatch.setattr(versions, "installed", {"executorch": "1.5.1", "torch": "2.15.0", "torchao": "0.18.0"}.get)
    doctor = cli("doctor")
    assert doctor.code == 4
    assert 'pip install "torch==2.14.*"' in doctor.out
    export("demo:digits").assert_error(4, "executorch 1.5.1 needs 2.13 or 2.14")
