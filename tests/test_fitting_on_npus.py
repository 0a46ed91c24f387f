"""The fitting passes know no backend: they read each one's grids and ranges from the graph."""

import pytest
import torch
from torch import nn

import etx


def operators(manifest):
    found = manifest["delegation"]
    return found["delegated_ops"], {item["op"]: item["count"] for item in found["fallback"]}


@pytest.mark.parametrize("recipe", ["arm/tosa-int8", "samsung/preview-a8w8"])
@torch.no_grad()
def test_uneven_channels_are_evened_out(recipe):
    first, depthwise, last = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 8, 1)
    sizes = torch.logspace(-1, 1, 16)
    first.weight *= sizes[:, None, None, None]
    first.bias *= sizes
    depthwise.bias *= sizes
    last.weight /= sizes[None, :, None, None]
    model = nn.Sequential(first, nn.ReLU(), depthwise, nn.ReLU(), last).eval()
    data = [(torch.randn(1, 3, 12, 12),) for _ in range(24)]
    plain, fitted = (
        etx.export(model, data[0], recipe, calibration=data[4:], evaluation=data[:4], skip_passes=skipped).manifest
        for skipped in (["common/equalize", "common/gptq"], [])
    )
    assert fitted["verification"]["sqnr_db"] > plain["verification"]["sqnr_db"] + 12
    assert operators(fitted) == operators(plain)
