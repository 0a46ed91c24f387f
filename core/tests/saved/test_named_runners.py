"""Runners that the user chooses by name."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")

RUNNERS = """
import functools

class BoardOptions(etx.Options):
    gain: float = 1
    plugged: bool = True
    backend: bool = True

@hook
def get_supported_runners():
    return [etx.RunnerSpec(name, f"Acme's {name}", BoardOptions) for name in ("board", "model")]

@hook
def check_runner(options):
    return [etx.Check("Acme cable", options.plugged, "loose.", "Plug it in.")]

def load(options, program, method):
    if not options.backend:
        raise etx.UnavailableError("The board lacks that backend.")
    run = etx.get_runner("executorch").load(program, method)
    return lambda inputs: [output * options.gain for output in run(inputs)]

def count(program, method, inputs, threads, seconds):
    return {"instructions": inputs[0].numel()}

@hook
def create_named_runner(name, options):
    more = {"is_emulated": True, "measure": count} if name == "model" else {}
    return etx.Runner(name, functools.partial(load, options), **more)
"""
EXPORT = ["export", "models.py:net", "-r", "acme/fp32", "-o", "net.pte"]


@pytest.fixture(autouse=True)
def _installed(acme):
    acme(RUNNERS)


def test_the_listing_and_bad_choices(cli, models):
    assert {"executorch", "acme/board"} <= {item["name"] for item in cli("runners", "--json").json}
    assert "gain (float; default 1)" in cli("runners", "acme/board").out
    assert "Acme cable" in json.dumps(cli("doctor", "--json").json)
    cli(*EXPORT, "--runner", "acme/bord").assert_error(2, "Did you mean acme/board?")
    cli(*EXPORT, "--runner", "board").assert_error(2, "lacks its prefix")
    cli(*EXPORT, "--runner", "other/board").assert_error(4, "the prefix other")
    cli(*EXPORT, "-R", "gain=2").assert_error(2, "--runner")
    cli(*EXPORT, "-R", "gian=2", "--runner", "acme/board").assert_error(2, "Did you mean gain?")
    cli(*EXPORT, "--runner", "acme/board", "--no-verify").assert_error(2, "verification off")
    cli(*EXPORT, "--runner", "acme/board", "-R", "plugged=false").assert_error(4, "Plug it in.")
    # The user asked for this runner, so "unverified" will not do.
    cli(*EXPORT, "--runner", "acme/board", "-R", "backend=false").assert_error(4, "lacks that backend")
    assert not Path("net.pte").exists()


def test_the_verdict_is_the_runners_and_is_never_cached(cli, models):
    assert cli(*EXPORT, "--json").json["verification"]["runner"] == "executorch"
    for _ in range(2):
        manifest = cli(*EXPORT, "--runner", "acme/board", "--json").json
        assert (manifest["verification"]["runner"], manifest["cached"]) == ("acme/board", False)
    cli(*EXPORT, "--runner", "acme/board", "-R", "gain=1.1").assert_error(3, "SQNR of 20.0 dB")


def test_each_command_takes_one(cli, models):
    models("net.pte")
    np.savez("in.npz", input=np.random.rand(20, 2, 16).astype(np.float32))
    doubled, x = ["--runner", "acme/board", "-R", "gain=2"], torch.from_numpy(np.load("in.npz")["input"])
    usual = etx.load("net.pte")(x[0])
    assert cli("run", "net.pte", "--inputs", "in.npz", "-o", "out.npz", *doubled).code == 0
    assert np.allclose(np.load("out.npz")["output"][0], usual * 2)
    runner = etx.get_runner("acme/board", gain=2)
    assert torch.equal(etx.load("net.pte", runner=runner)(x[0]), usual * 2)
    assert torch.equal(etx.known_answers("net.pte", "in.npz", runner)[0].expected[0], usual * 2)
    cli("verify", "net.pte", "models.py:net", *doubled).assert_error(3)
    cli("bench", "net.pte", *doubled).assert_error(4, "measures nothing")
    assert cli("bench", "net.pte", "--runner", "acme/model", "--json").json["instructions"] == 32
    assert "instructions  32" in cli("bench", "net.pte", "--runner", "acme/model").out

    emulated = ["verify", "net.pte", "models.py:net", "--eval", "in.npz", "--runner", "acme/model"]
    assert "only 8 samples" in cli(*emulated).out
    assert cli(*emulated, "--max-samples", 12, "--json").json["samples"] == 12


def test_answers_are_recorded_where_only_the_export_can_run_the_program(cli, models, npu):
    assert "known_answers" not in models("host.pte").manifest
    models("a.pte", recipe="chip/npu")
    for recorded, run in zip(etx.known_answers("a.pte"), etx.known_answers("host.pte"), strict=True):
        torch.testing.assert_close((recorded.inputs, recorded.expected), (run.inputs, run.expected), rtol=0, atol=0)
    # Later releases must make up the same inputs.
    assert recorded.inputs[0][0, :2].tolist() == pytest.approx([0.417022, 0.720324], abs=1e-6)
    models("b.pte", "other", "chip/npu")
    assert cli("diff", "a.pte", "b.pte").code == 3
    np.savez("in.npz", input=np.ones((2, 16)))
    cli("diff", "a.pte", "b.pte", "--inputs", "in.npz").assert_error(3, "cannot be compared")
