"""Batch norms that torchao or a backend would fold into a layer that something else reads."""

import importlib.metadata

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx
from etx_builtins.workarounds import batch_norms

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")
CASES = {
    "the result is read elsewhere": lambda m, x: (y := m.conv(x)) + m.first(y).relu(),
    "two norms of one result": lambda m, x: m.first(y := m.conv(x)) + m.second(y),
    "a norm for each call": lambda m, x: m.first(m.conv(x)) + m.second(m.conv(x.relu())),
    "a block called twice": lambda m, x: m.first(m.conv(m.first(m.conv(x)).relu())),
    "one call has no norm": lambda m, x: m.first(m.conv(x)) + m.conv(x.relu()),
    "a linear's result is read elsewhere": lambda m, x: m.flat(y := m.linear(x[:, 0, 0])) + y,
    "after a linear": lambda m, x: m.flat(m.linear(x[:, 0, 0])),
    "two in a row": lambda m, x: m.second(m.first(m.conv(x))),
    "other channels than a linear's": lambda m, x: m.flat(m.linear(x[:, 0])),
    "a computed weight": lambda m, x: m.first(F.conv2d(x, m.conv.weight - m.conv.weight.mean())),
    "grouped and transposed": lambda m, x: m.first(m.transposed(x)),
}
QUIETLY_WRONG = list(CASES)[:6]


class Net(nn.Module):
    """An output for each case. The norms do so little that a wrong fold looks like the loss of quantization."""

    def __init__(self, names, has_state):
        super().__init__()
        self.register_buffer("last", torch.zeros(8, 8, 8) if has_state else None)
        self.names, self.parts = names, nn.ModuleList(nn.Module() for _ in names)
        for m in self.parts:
            m.conv, m.linear = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.Linear(8, 8)
            m.transposed = nn.ConvTranspose2d(8, 8, 2, 2, groups=2)
            m.first, m.second, m.flat = nn.BatchNorm2d(8), nn.BatchNorm2d(8), nn.BatchNorm1d(8)
            for norm in (m.first, m.second, m.flat):
                norm.weight.data.uniform_(0.7, 1.3)
                norm.running_mean.uniform_(-0.1, 0.1)
        self.eval()

    def forward(self, x):
        if self.last is not None:
            x = x - self.last.copy_(x.mean(0))
        return [CASES[name](part, x) for name, part in zip(self.names, self.parts, strict=True)]


def decibels(names, recipe, batches=None, has_state=False, **arguments):
    samples = [(x,) for x in batches or torch.randn(4, 4, 8, 8, 8)]
    manifest = etx.export(Net(names, has_state), samples[0], recipe, calibration=samples, **arguments).manifest
    return {name: found["sqnr_db"] for name, found in zip(names, manifest["verification"]["outputs"], strict=True)}


@pytest.mark.parametrize(
    ("recipe", "has_state"),
    [
        *((f"xnnpack/{name}", has_state) for name in ("fp32", "int8-static") for has_state in (False, True)),
        ("arm/tosa-fp32", False),
        ("samsung/preview-a8w8", False),
        pytest.param("arm/tosa-int8", False, marks=pytest.mark.slow),
    ],
)
def test_each_is_right(recipe, has_state):
    found = decibels(list(CASES), recipe, has_state=has_state)
    assert min(found.values()) > (110 if "fp32" in recipe else 30), found


@pytest.mark.slow
def test_each_is_right_after_training():
    x = torch.randn(4, 8, 8, 8)  # Training averages the ranges of its batches, which would clip any other.
    found = decibels(QUIETLY_WRONG, "xnnpack/int8-static", [x], options={"qat": True}, train=lambda m: m.eval()(x))
    assert min(found.values()) > 24, found


def test_torchao_still_folds_them_wrongly(monkeypatch):
    monkeypatch.setattr(batch_norms, "fold", lambda method, *_: method)
    found = decibels(QUIETLY_WRONG, "xnnpack/int8-static", min_sqnr=0)
    assert max(found.values()) < 25, found


def test_executorch_folds_a_shared_layer_wrongly_until_1_6(monkeypatch):
    monkeypatch.setattr(batch_norms, "fold", lambda method, *_: method)
    if importlib.metadata.version("executorch").startswith("1.5."):
        with pytest.raises(etx.VerificationError, match="lowering fault"):
            decibels(["a norm for each call"], "xnnpack/fp32")
    else:
        assert decibels(["a norm for each call"], "xnnpack/fp32")["a norm for each call"] > 110


def test_a_wrong_fold_is_not_taken_for_the_loss_of_quantization(monkeypatch):
    fused = batch_norms._fused
    monkeypatch.setattr(batch_norms, "_fused", lambda *arguments: [tensor * 1.05 for tensor in fused(*arguments)])
    with pytest.raises(etx.VerificationError, match="The cause is folding batch norms"):
        decibels(["a norm for each call"], "xnnpack/int8-static")


def test_arm_still_fails_on_a_norm_after_a_linear():
    with pytest.raises(etx.ExportError, match="4-dimensional"):
        decibels(["after a linear"], "arm/tosa-fp32", skip_passes=["common/batch-norm"])
