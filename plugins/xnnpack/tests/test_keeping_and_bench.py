"""The core's --keep-float, --keep-on-cpu and ``etx bench``, which need a real backend."""

import numpy as np
import pytest
import torch
from torch import nn

import etx


def digits(cli, *flags, recipe="int8-static"):
    return cli("export", "demo:digits", "-r", f"xnnpack/{recipe}", "-o", "d.pte", "--json", *flags)


@pytest.mark.parametrize("glob", ["features.2", "features.3"])
def test_keep_float_takes_a_layer_with_its_fused_activation(cli, glob):
    manifest = digits(cli, "--keep-float", glob, "--max-samples", 8).json
    assert manifest["quantization"]["weight_share"] == pytest.approx(1 - 4608 / 15248, abs=1e-3)
    assert manifest["keep_float"] == [glob]
    assert not manifest["delegation"]["fallback"]


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int4-grouped"])
def test_keep_float_reaches_embeddings_and_source_transforms(recipe):
    model = nn.Sequential(nn.Embedding(32, 32), nn.Sequential(nn.Linear(32, 32)), nn.Linear(32, 64)).eval()
    result = etx.export(model, (torch.arange(8)[None],), f"xnnpack/{recipe}", keep_float=["[01]"])
    assert result.manifest["quantization"]["weight_share"] == 0.5


@pytest.mark.parametrize("recipe", ["fp32", "int8-static"])
def test_keep_on_cpu(cli, recipe):
    flags = ["--keep-on-cpu", "features.2", "--keep-on-cpu", "class*", "--max-samples", 8]
    delegation = digits(cli, *flags, recipe=recipe).json["delegation"]
    kept = [entry for entry in delegation["fallback"] if "--keep-on-cpu" in entry["reason"]]
    assert {name for entry in kept for name in entry["modules"]} == {"features.2", "classifier"}
    stretches = [(part["from"], part["to"]) for part in delegation["map"] if part["backend"]]
    assert stretches[:2] == [("features.0", "features.1"), ("features.3", "features.5")]


@pytest.mark.parametrize("flag", ["--keep-float", "--keep-on-cpu"])
def test_a_glob_that_matches_nothing(cli, flag):
    digits(cli, flag, "clasifier").assert_error(2, flag, "Did you mean classifier?")


def test_bench(cli, module_of):
    model = module_of(lambda self, x: self.b(self.a(x).cumsum(0)), a=nn.Linear(64, 64), b=nn.Linear(64, 4))
    shapes = {"x": {0: torch.export.Dim("rows", max=32)}}
    etx.export(model, (torch.randn(2, 64),), "xnnpack/fp32", dynamic_shapes=shapes, verify=False).save("m.pte")
    result = cli("bench", "m.pte", "--threads", 2, "--seconds", 0, "--json").json
    assert (result["threads"], result["inputs"]) == (2, {"x": [32, 64]})
    assert min(result[key] for key in ("latency_ms", "load_ms", "memory_bytes")) > 0
    assert {part["name"] for part in result["breakdown"]} == {"partition 1", "partition 2", "cumsum.out"}
    assert sum(part["share"] for part in result["breakdown"]) == pytest.approx(1, abs=0.01)
    np.savez("in.npz", x=np.ones((3, 64), np.float32))
    assert "x [3, 64]" in cli("bench", "m.pte", "--inputs", "in.npz", "--seconds", 0).out
    cli("bench", "none.pte").assert_error(2, "none.pte")
