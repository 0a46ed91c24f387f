"""A Core ML program is verified together with the XNNPACK partitions that --cpu-recipe adds."""

import pytest
import torch
from torch import nn

import etx


@pytest.mark.parametrize("recipe", ["coreml/fp16", "coreml/int8"])
def test_xnnpack_takes_what_core_ml_leaves(recipe):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)).eval()
    samples = [(torch.randn(2, 16),) for _ in range(4)]
    arguments = {"calibration": samples, "keep_on_cpu": ["2"], "cpu_recipe": "xnnpack/fp32"}
    manifest = etx.export(model, samples[0], recipe, **arguments).manifest
    assert manifest["verification"]["status"] == "passed"
    assert manifest["delegation"]["fallback"] == []
    partitions = {backend: found["partitions"] for backend, found in manifest["delegation"]["backends"].items()}
    assert partitions == {"CoreMLBackend": 2, "XnnpackBackend": 1}
