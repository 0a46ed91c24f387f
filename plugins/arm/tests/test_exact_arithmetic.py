"""Integers and NaN come through a quantized program for an NPU as they do through the model."""

import math

import pytest
import torch
from torch import nn

import etx


def exported(model, sample, tmp_path):
    samples = [sample() for _ in range(8)]
    result = etx.export(model, samples[0], "arm/tosa-int8", calibration=samples)
    result.save(tmp_path / "model.pte")
    return etx.load(tmp_path / "model.pte")


@pytest.mark.parametrize(("dtype", "large"), [(torch.int64, 10**12), (torch.int32, 10**8)])
def test_integers_beside_a_quantized_layer(module_of, tmp_path, dtype, large):
    def forward(self, x, n):
        return self.linear(x), (n - 2) % 7, n.sum(1) - 4 * n[:, 0], n // 3

    model = module_of(forward, linear=nn.Linear(16, 8))
    program = exported(model, lambda: (torch.rand(2, 16), torch.randint(3, 30, (4, 4), dtype=dtype)), tmp_path)
    inputs = torch.rand(2, 16), torch.randint(-large, large, (4, 4), dtype=dtype)
    torch.testing.assert_close(program(*inputs)[1:], model(*inputs)[1:], rtol=0, atol=0)


def test_what_replaces_a_nan_is_not_clipped(module_of, tmp_path):
    def forward(self, x):
        return self.linear(x.nan_to_num(-9.0)) + self.other(torch.where(x.isnan(), 1.0, x * 2))

    model, x = module_of(forward, linear=nn.Linear(16, 8), other=nn.Linear(16, 8)), torch.rand(2, 16)
    x[0, 3] = math.nan
    torch.testing.assert_close(exported(model, lambda: (torch.rand(2, 16),), tmp_path)(x), model(x), rtol=0, atol=0.03)
