"""``etx verify``."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")

SAMPLES = [(torch.rand(2, 16, generator=torch.Generator().manual_seed(seed)),) for seed in range(30)]


def test_the_same_verdict_and_then_on_new_data_with_a_metric(cli, models):
    manifest = models("net.pte").manifest
    assert cli("verify", "net.pte", "models.py:net", "--json").json == manifest["verification"]
    rows, program = torch.randn(40, 16) * 3, etx.load("net.pte")
    np.savez("new.npz", input=rows, labels=torch.cat([program(batch).argmax(1) for batch in rows.split(2)]))
    command = ["verify", "net.pte", "models.py:net", "--eval", "new.npz"]
    section = cli(*command, "--metric", "accuracy", "--max-drop", "accuracy=0", "--json").json
    assert (section["samples"], section["data"], section["metrics"]["accuracy"]["drop"]) == (20, "evaluation", 0)
    cli(*command, "--min-sqnr", 190).assert_error(3, "floor 190 dB", "net.pte.failed.npz")
    assert json.loads(Path("net.pte.json").read_text()) == manifest


@pytest.mark.parametrize(
    ("factory", "words"),
    [("other", "SQNR of"), ("wider", "[2, 6]"), ("image", "does not take"), ("two", "first, second")],
)
def test_another_model_fails(cli, models, factory, words):
    models("net.pte", verify=False)
    outcome = cli("verify", "net.pte", f"models.py:{factory}", "--json")
    outcome.assert_error(3, words)
    assert "lowering" not in outcome.err


def test_sizes_and_floors_are_the_exports(cli, models):
    shapes = {"input": {0: torch.export.Dim("batch", min=3, max=9)}}
    models("net.pte", example_inputs=(torch.rand(4, 16),), dynamic_shapes=shapes, min_sqnr=90, min_agreement=0.75)
    for factory in ("net", "bare"):
        section = cli("verify", "net.pte", f"models.py:{factory}", "--json").json
        assert section["probes"] == ["input of shape [3, 16]", "input of shape [9, 16]"]
        assert (section["min_sqnr_db"], section["min_agreement"]) == (90, 0.75)


def test_a_quantized_program_is_held_to_what_it_had(cli, models, int8):
    before = models("net.pte", recipe=int8, calibration=SAMPLES).manifest["verification"]["sqnr_db"]
    np.savez("usual.npz", input=np.random.RandomState(0).rand(40, 16))
    # Too few for each to be judged alone.
    np.savez("clipped.npz", input=np.random.RandomState(0).rand(14, 16) * 1.45)
    assert cli("verify", "net.pte", "models.py:net", "--eval", "usual.npz", "--json").json["sqnr_db"] > before - 3
    # Each of these is above the usual floor of 10 dB.
    cli("verify", "net.pte", "models.py:tuned", "--eval", "usual.npz").assert_error(3, "weights are not those")
    cli("verify", "net.pte", "models.py:net", "--eval", "clipped.npz").assert_error(3, "floor 20 dB")
    allowed = cli("verify", "net.pte", "models.py:net", "--eval", "clipped.npz", "--min-sqnr", 10)
    assert (allowed.code, "at the export it was" in allowed.err) == (0, True)


def test_a_program_that_etx_did_not_make(cli, models):
    from executorch.exir import to_edge

    models("unused.pte", verify=False)
    namespace = {}
    exec(Path("models.py").read_text(), namespace)
    for file, shapes in (("fixed.pte", None), ("dynamic.pte", ({0: torch.export.Dim("batch", max=8)},))):
        program = torch.export.export(namespace["bare"](), (torch.rand(3, 16),), dynamic_shapes=shapes)
        Path(file).write_bytes(to_edge(program, constant_methods={"size": 3}).to_executorch().buffer)
        assert cli("verify", file, "models.py:net", "--json").json["sqnr_db"] > 100
        cli("verify", file, "models.py:other").assert_error(3, "--min-sqnr")
    assert (
        cli("verify", "dynamic.pte", "models.py:net", "--dynamic", "input:0=1..8", "--json").json["coverage"]["sizes"]
        == 2
    )
    cli("verify", "fixed.pte", "models.py:net", "--dynamic", "input:0=1..8").assert_error(
        3, "float32 [3, 16] in the program"
    )
    assert cli("diff", "fixed.pte", "dynamic.pte").code == 3
    Path("fixed.pte").write_bytes(Path("fixed.pte").read_bytes()[:300])
    cli("verify", "fixed.pte", "models.py:net").assert_error(1, "could not be read")


def test_a_schemes_options_are_the_exports(cli, acme):
    acme("""
        @hook
        def get_model_schemes():
            return ["zoo"]

        @hook
        def load_model(options):
            import torch
            return etx.Model(torch.nn.LeakyReLU(float(options.get("slope", 1))), (torch.linspace(-1, 1, 9),))
    """)
    assert cli(
        "export", "zoo:x", "-M", "slope=0.5", "-M", "log=/var/log", "-r", "acme/fp32", "-o", "x.pte", "--json"
    ).json["model_options"] == {"slope": "0.5"}
    assert "As at the export: -M slope=0.5." in cli("verify", "x.pte", "zoo:x").out
    cli("verify", "x.pte", "zoo:x", "-M", "slope=0.2").assert_error(3)
