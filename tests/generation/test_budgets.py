"""``--max-kl`` in an export, and in the workbench."""

import shlex
from pathlib import Path

import pytest

import etx


@pytest.fixture
def model(tiny):
    found = tiny("llama", num_hidden_layers=1, tie_word_embeddings=True)
    return found.name, "-M", f"task={found.task}", "-M", "context=24"


def test_over_the_budget_is_quantization_loss(model, cli):
    outcome = cli("export", *model, "-r", "xnnpack/int4-grouped", "--max-kl", "1e-4", "-o", "a.pte")
    outcome.assert_error(3, "KL divergence", "budget 0.0001", "quantization loss")
    assert not list(Path().glob("a.pte*"))


@pytest.mark.slow
def test_compare_shows_the_divergence(model, cli):
    exact, rough = cli("compare", *model, "-r", "xnnpack/fp32", "-r", "xnnpack/int4-grouped", "--json").json
    assert exact["kl_divergence"] < 1e-6 < rough["kl_divergence"]
    assert exact["top1_agreement"] == 1 > rough["top1_agreement"]
    assert exact["latency_ms"] > 0


@pytest.mark.slow
def test_tune_keeps_modules_in_float_to_meet_it(model, cli):
    flags = (*model, "-r", "xnnpack/int4-grouped", "-O", "group_size=32", "-O", "tied_bits=8", "--json")
    most = cli("export", *flags, "--max-kl", 20, "-o", "a.pte").json["verification"]["kl_divergence"] / 2
    manifest = cli("tune", *flags, "--max-kl", most, "-o", "t.pte").json
    assert manifest["keep_float"]
    assert 0 < manifest["verification"]["kl_divergence"] <= most
    assert manifest["verification"]["data"] == "held-out"
    assert "tokenizer.json" in etx.ExportResult.read("t.pte").files
    assert cli(*shlex.split(manifest["command"])[1:], "--json").json["sha256"] == manifest["sha256"]
