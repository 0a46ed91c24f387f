import os

import pytest
import torch

import etx
from etx_plugin_arm.emulation import layer


def test_the_emulation_layer_and_xnnpack_run_one_program():
    if not (check := layer.check()).ok and not os.environ.get("CI"):
        pytest.skip(f"needs {check.name}. {check.remedy}")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 4))
    arguments = {"keep_on_cpu": ["1"], "cpu_recipe": "xnnpack/fp32"}
    manifest = etx.export(model, (torch.randn(1, 8),), "arm/vgf-fp32", **arguments).manifest
    assert (manifest["backends"], manifest["backend"]["vgf_version"]) == (["VgfBackend", "XnnpackBackend"], "0.5.0")
    assert manifest["verification"]["runner"] == "vulkan-emulation-layer"
    assert manifest["verification"]["sqnr_db"] > 100
