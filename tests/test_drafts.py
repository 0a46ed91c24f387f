"""A draft's simulation against real programs, and one recipe's search, in this process."""

from pathlib import Path

import pytest

import etx
from etx_plugin_workbench.tuning.budget import Budget
from etx_plugin_workbench.tuning.ladder import Search
from etx_plugin_workbench.tuning.remedies import each, missing_passes
from etx_plugin_workbench.tuning.search import best_of

OUTLIER = f"{Path(__file__).with_name('data') / 'outlier.py'}:model"
WITHOUT_FITTING = each("--skip-pass", missing_passes(["demo:digits", "-r", "xnnpack/fp32"]))
MODELS = """
import etx, torch
from torch import nn

def with_samples(net, make):
    samples = [(make(),) for _ in range(48)]
    return etx.Model(net.eval(), samples[0], calibration=samples[:32], evaluation=samples[32:])

def uneven_rows():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    return with_samples(net, lambda: torch.randn(8, 32) * torch.logspace(-1, 1.5, 8)[:, None])

def table():
    torch.manual_seed(0)
    return with_samples(nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32)), lambda: torch.randint(64, (1, 8)))

def large_channel():
    torch.manual_seed(0)
    net = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    with torch.no_grad():
        net[0].weight[0], net[0].bias[0] = 30, 100
        net[1].weight[:, 0] /= 100
    return with_samples(net, lambda: torch.randn(1, 16, 32))
"""


@pytest.fixture(autouse=True)
def _models(cli):
    Path("nets.py").write_text(MODELS)


def test_an_export_goes_on_from_the_simulation_which_it_matches():
    steps, arguments = [], ["nets.py:uneven_rows", "-r", "xnnpack/int8-dynamic"]
    draft = etx.Draft(arguments, progress=steps.append)
    simulated = draft.accuracy()["sqnr_db"]
    result = draft.export()
    assert steps.count("Capturing the graph") == steps.count("Quantizing") == 1
    assert result.manifest["verification"]["sqnr_db"] == pytest.approx(simulated, abs=0.5)
    assert result.manifest == etx.Draft(arguments).export().manifest
    assert str(Path("nets.py").resolve()) in draft.files_read


def test_variants_share_a_capture_and_run_the_quantized_passes():
    steps, arguments = [], ["nets.py:table", "-r", "xnnpack/int8-dynamic"]
    source = etx.Draft(arguments)
    rounded, exact = (
        source.variant([*arguments, *more], progress=steps.append) for more in ([], ["-O", "quantize_embeddings=false"])
    )
    assert rounded.accuracy(["1"])["sqnr_db"] < 60 < 100 < exact.accuracy(["1"])["sqnr_db"]
    assert (rounded.weight_bytes, exact.weight_bytes) == (64 * 32 + 32 * 32, 4 * 64 * 32 + 32 * 32)
    assert steps.count("Capturing the graph") == 1


@pytest.mark.parametrize(("recipe", "bits"), [("int8-dynamic", 8), ("int8-static", 8), ("int4-grouped", 4)])
def test_a_fitted_layer_can_be_put_back_in_float(recipe, bits):
    passes = ["--pass", "common/smooth"]
    draft = etx.Draft(["nets.py:large_channel", "-r", f"xnnpack/{recipe}", *passes])
    assert "common/smooth" in draft.changed_by
    assert draft.weight_bytes == 2 * 32 * 32 * bits // 8
    assert draft.accuracy()["sqnr_db"] < 60 < 90 < draft.accuracy(draft.modules)["sqnr_db"]


def search(arguments, budget, rivals=()):
    steps = []
    return best_of(Search(budget, lambda: rivals, etx.Progress(steps.append)), arguments, Path("t.pte"), None), steps


def test_passes_that_a_recipe_lacks_come_before_float(install):
    install(
        "plain",
        """
        @hook
        def get_supported_recipes():
            return [etx.RecipeSpec("int8", "XNNPACK's without its passes")]

        @hook
        def create_recipe(name):
            return etx.get_recipe("xnnpack/int8-dynamic")
        """,
    )
    row, _ = search(["nets.py:large_channel", "-r", "plain/int8"], Budget(min_sqnr=30))
    assert (row["status"], row["promoted"]) == ("passed", ())
    assert "common/smooth" in row["arguments"]
    assert row["sqnr_db"] >= 30


def test_a_candidate_that_cannot_win_is_not_lowered():
    whole = {"quantized": 16384, "quantizable": 16384, "weight_bytes": 4096}
    rival = {"name": "int8", "bytes": 9000, "cost": whole, "is_outrun": False}
    row, steps = search([OUTLIER, "-r", "xnnpack/int4-per-channel"], Budget(min_sqnr=35), [rival])
    assert row["status"] == "dropped"
    assert "Lowering" not in steps


def test_the_search_keeps_a_metric_within_its_budget():
    arguments = [OUTLIER, "-r", "xnnpack/int8-dynamic", "--metric", "cosine", *WITHOUT_FITTING]
    row, steps = search(arguments, Budget(max_drop={"cosine": 0.001}))
    assert (row["promoted"], steps.count("Lowering")) == (("4",), 1)
    assert row["metrics"]["cosine"]["drop"] <= 0.001
