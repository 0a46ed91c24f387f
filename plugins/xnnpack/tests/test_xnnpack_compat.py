"""Fails when a private name in ``_compat`` moves or changes its meaning."""

import pytest
import torch
from executorch.backends.xnnpack import xnnpack_preprocess
from torch import nn

import etx
from etx_plugin_xnnpack import _compat


def test_the_skipped_passes_exist():
    assert set(_compat.NEEDS) <= {item.__name__ for item in xnnpack_preprocess.XNNPACKPassManager(None).passes}


@pytest.mark.parametrize("recipe", ["xnnpack/fp32", "xnnpack/int8-static"])
def test_skipping_idle_passes_changes_no_byte(module_of, monkeypatch, recipe):
    def forward(self, x):
        x = nn.functional.interpolate(self.image(x), scale_factor=2, mode="bilinear")
        return self.last(self.line(torch.cat([x] * 6, 1).flatten(2)).cumsum(-1))

    image = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.PReLU())
    model = module_of(forward, image=image, line=nn.Conv1d(12, 2, 3), last=nn.Linear(14, 4))
    inputs, original = (torch.randn(1, 2, 4, 4),), xnnpack_preprocess.XNNPACKPassManager
    usual = etx.export(model, inputs, recipe, calibration=[inputs], verify=False)
    monkeypatch.setattr(_compat, "NEEDS", {})
    assert etx.export(model, inputs, recipe, calibration=[inputs], verify=False).buffer == usual.buffer
    assert xnnpack_preprocess.XNNPACKPassManager is original
