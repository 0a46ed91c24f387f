"""``etx diff``."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")


def failed(outcome):
    assert outcome.code == 3, outcome.err
    return {failure["check"] for failure in json.loads(outcome.out)["failures"]}


def test_a_repeated_export_passes_and_other_weights_do_not(cli, models):
    for file, factory in (("a.pte", "net"), ("again.pte", "net"), ("tuned.pte", "tuned")):
        models(file, factory, verify=False)
    result = cli("diff", "a.pte", "again.pte", "--max-growth", 0, "--json").json
    assert (result["status"], result["outputs"]["sqnr_db"], result["versions"]) == ("passed", 200, {})
    assert failed(cli("diff", "a.pte", "tuned.pte", "--json")) == {"outputs"}
    assert cli("diff", "a.pte", "tuned.pte", "--min-sqnr", 15).code == 0
    Path("tuned.pte.json").unlink()
    assert failed(cli("diff", "a.pte", "tuned.pte", "--json")) == {"outputs"}
    cli("diff", "a.pte", "again.pte", "--max-growth", "nan").assert_error(2, "0.05 for 5%")
    cli("diff", "a.pte", "absent.pte").assert_error(2, "absent.pte")


def test_a_changed_signature(cli, models):
    models("a.pte", verify=False)
    models("dynamic.pte", verify=False, dynamic_shapes={"input": {0: torch.export.Dim("batch", max=4)}})
    for name in ("wider", "two"):
        models(f"{name}.pte", name, verify=False)
    for file, words in [("dynamic", "is input: float32 [1..4, 16]"), ("wider", "[2, 6]"), ("two", "forward is gone")]:
        outcome = cli("diff", "a.pte", f"{file}.pte", "--json")
        assert failed(outcome) == {"signature"}
        assert words in outcome.err


def test_growth_operators_and_delegation(cli, models, int8):
    np.savez("in.npz", input=np.random.RandomState(0).rand(30, 2, 16))
    small, large = models("int8.pte", recipe=int8, calibration="in.npz"), models("fp32.pte", verify=False)
    growth = len(large.buffer) / len(small.buffer) - 1
    command = ["diff", "int8.pte", "fp32.pte", "--inputs", "in.npz", "--json", "--max-growth"]
    assert failed(cli(*command, growth - 0.01)) == {"size"}
    result = cli(*command, growth + 0.01).json
    assert "aten::addmm.out" in result["operators"]["added"]
    assert result["backends"]["removed"] == ["XnnpackBackend"]
    assert result["delegation"]["partitions"] == {"a": 1, "b": 0}
    assert result["outputs"]["calls"] == 30
    assert result["outputs"]["sqnr_db"] == pytest.approx(small.manifest["verification"]["sqnr_db"], abs=0.5)
    Path("folder").mkdir()
    for number in range(3):
        np.save(f"folder/{number}.npy", np.full((2, 16), number / 3))
    assert cli("diff", "int8.pte", "int8.pte", "--inputs", "folder", "--json").json["outputs"]["calls"] == 3
    assert failed(cli("diff", "fp32.pte", "int8.pte", "--json")) == {"outputs"}
    # Made-up inputs stay in a usual calibrated range.
    assert cli("diff", "fp32.pte", "int8.pte", "--min-sqnr", 15).code == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(lambda self, x: x.abs(), lambda self, x: x.relu(), id="negative values"),
        pytest.param(lambda self, x: x.argmax(), lambda self, x: x.argmin(), id="integers"),
        pytest.param(lambda self, x: x * 1, lambda self, x: x * (torch.arange(x.shape[0]) < 90), id="the largest size"),
        pytest.param(
            lambda self, x: x + self.calls.add_(1), lambda self, x: x + self.calls.mul_(0).add_(1), id="state"
        ),
    ],
)
def test_made_up_inputs_show_a_change_of(cli, module_of, first, second):
    for file, forward in (("a.pte", first), ("b.pte", second)):
        shapes = {"x": {0: torch.export.Dim("length", min=2, max=99)}}
        model = module_of(forward, calls=torch.zeros(1))
        etx.export(model, (torch.ones(4),), etx.ExportRecipe(), dynamic_shapes=shapes, verify=False).save(file)
    assert failed(cli("diff", "a.pte", "b.pte", "--json")) == {"outputs"}


def test_what_an_app_depends_on_is_shown(cli):
    for file, number in (("a.pte", 1), ("b.pte", 2)):
        more = {"files": {"words.txt": bytes(number)}, "constant_methods": {"end": number}}
        model = etx.Model(
            torch.nn.ReLU(), (torch.ones(2),), source={"labels": ["no", "yes"][:: 3 - 2 * number]}, **more
        )
        etx.export(model, recipe=etx.ExportRecipe(), verify=False).save(file)
    settings = cli("diff", "a.pte", "b.pte", "--json").json["settings"]
    assert set(settings) == {"end", "checksum of words.txt", "checksum of the labels"}
    assert "end 1 to 2" in cli("diff", "a.pte", "b.pte").out
