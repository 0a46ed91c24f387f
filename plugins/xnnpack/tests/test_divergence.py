"""The default limit on the KL divergence of a program that generates."""

import re

import pytest
import torch
from torch import nn

import etx


def decoder(module_of, outlier=0.0):
    layers = nn.Sequential(nn.Embedding(64, 32), *(nn.Linear(32, 32) for _ in range(4)), nn.Linear(32, 64))
    layers[5].weight.data *= 500
    layers[2].bias.data[0] += outlier
    layers[3].weight.data[:, 0] = 0
    model = module_of(lambda self, tokens: self.layers(tokens)[:, -1], layers=layers)
    texts = [[etx.Call("forward", (token.view(1, 1),)) for token in text] for text in torch.arange(64).view(4, 16)]
    return etx.Model(model, (torch.tensor([[1]]),), logits_method="forward", evaluation=texts)


def test_rounding_to_int4_fails_until_the_limit_is_raised(module_of):
    model = decoder(module_of)
    with pytest.raises(etx.VerificationError, match=r"KL divergence .* \(budget 0.25\)") as caught:
        etx.export(model, recipe="xnnpack/int4-per-channel")
    enough = float(re.search(r"--max-kl ([\d.]*\d)", caught.value.remedy)[1])
    checked = etx.export(model, recipe="xnnpack/int4-per-channel", max_kl=enough).manifest["verification"]
    assert 0.25 < checked["kl_divergence"] < checked["max_kl"] == enough < 1


def test_in_int8_the_layer_that_does_the_harm_is_left_in_float(module_of):
    manifest = etx.export(decoder(module_of, outlier=300), recipe="xnnpack/int8-dynamic").manifest
    assert manifest["verification"]["kl_divergence"] < 0.05
    assert "To keep the accuracy, these are left in float: layers.3." in manifest["notes"]
