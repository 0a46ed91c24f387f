"""One process exports for XNNPACK and for Qualcomm in turn, and one program holds partitions of both."""

import os

import pytest
import torch
from torch import nn

import etx
from etx_plugin_qualcomm import sdk

pytestmark = pytest.mark.skipif(not (sdk.checks()[0].ok or os.environ.get("CI")), reason="onnxruntime-qnn is missing")


def test_xnnpack_takes_what_the_npu_leaves_and_its_own_exports_do_not_change():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 6)).eval()
    samples = [(torch.randn(1, 3, 8, 8),) for _ in range(8)]

    def export(recipe, **arguments):
        return etx.export(model, samples[0], recipe, calibration=samples, **arguments)

    before = export("xnnpack/fp32").buffer
    both = export("qualcomm/int8", cpu_recipe="xnnpack/fp32", keep_float=["2"])
    assert both.manifest["backends"] == ["QnnBackend", "XnnpackBackend"]
    assert both.manifest["verification"]["sqnr_db"] > 25
    assert not [entry for entry in both.manifest["delegation"]["fallback"] if "convolution" in entry["op"]]
    assert torch.allclose(etx.Program(both.buffer, both.manifest)(*samples[0]), model(*samples[0]), atol=0.05)
    assert export("xnnpack/fp32").buffer == before
