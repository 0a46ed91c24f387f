"""Indexing on TOSA, whose own lowering fails on several indices and gives an assigned slice its tensor's scale."""

import torch
from torch import nn, randint, randn

import etx


def test_one_row_of_each_item(module_of):
    model = module_of(lambda _, x, rows: x[torch.arange(2), rows])
    result = etx.export(model, (randn(2, 5, 4), randint(0, 5, (2,))), "arm/tosa-fp32")
    x, rows = randn(2, 5, 4), torch.tensor([4, -2])
    assert torch.equal(etx.Program(result.buffer, result.manifest)(x, rows), model(x, rows))


def test_assigned_slices_of_very_different_sizes(module_of):
    def decode(self, x):
        y = self.linear(x).clone()
        y[..., :2] = y[..., :2].tanh() * 416
        y[..., 2:] = y[..., 2:].softmax(-1)
        return y

    model, samples = module_of(decode, linear=nn.Linear(8, 6)), [(randn(1, 12, 8) * 2,) for _ in range(32)]
    result = etx.export(model, samples[0], "arm/tosa-int8", calibration=samples)
    x = randn(1, 12, 8) * 2
    torch.testing.assert_close(
        etx.Program(result.buffer, result.manifest)(x)[..., 2:], model(x)[..., 2:], atol=0.03, rtol=0
    )


def test_arithmetic_on_a_mask_stays_on_the_cpu(module_of):
    def forward(self, x, mask):
        return self.linear(x), mask.sin(), mask.maximum(mask.flip(0)), mask.expand(2, 4, 4).tril()

    model, x = module_of(forward, linear=nn.Linear(4, 4)), randn(4, 4)
    result = etx.export(model, (x, x > 0), "arm/tosa-fp32")
    assert result.manifest["delegation"]["partitions"]
    torch.testing.assert_close(etx.Program(result.buffer, result.manifest)(x, x < 0), model(x, x < 0))
