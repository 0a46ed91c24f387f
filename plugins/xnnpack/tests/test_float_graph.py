"""A wrong capture must not hide in the margin of a quantized recipe."""

import pytest
import torch
from torch import nn, randn

import etx

RECIPES = ["int4-grouped", "int4-per-channel", "int8-dynamic", "int8-static", "fp16"]


def drifting(self, x):
    """Tracing sees another function than a call does, by 40 dB."""
    return self.linear(x) * (1.01 if torch.compiler.is_exporting() else 1)


def export(model, recipe, **arguments):
    samples = [(randn(4, 32),) for _ in range(4)]
    return etx.export(model, samples[0], f"xnnpack/{recipe}", calibration=samples, **arguments)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_slightly_wrong_capture_fails(module_of, recipe):
    with pytest.raises(etx.VerificationError, match=r"40.0 dB \(floor 60") as caught:
        export(module_of(drifting, linear=nn.Linear(32, 32)), recipe)
    assert caught.value.code == "wrong-capture"


def test_it_fails_under_a_raised_floor_and_with_training_too(module_of):
    model = module_of(drifting, linear=nn.Linear(32, 32))
    training = {"options": {"qat": True}, "train": lambda net: net(randn(4, 32))}
    for recipe, arguments in (("int4-grouped", {"min_sqnr": 12}), ("int8-static", training)):
        with pytest.raises(etx.VerificationError, match="captured graph differs"):
            export(model, recipe, **arguments)


@pytest.mark.parametrize("factor", [1, 1.01])
def test_layers_inside_a_branch_are_captured_again(module_of, factor):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda v: self.a(v), lambda v: self.b(v), (x,))
        return y * (factor if torch.compiler.is_exporting() else 1)

    model = module_of(forward, a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    if factor == 1:
        assert export(model, "int4-grouped").manifest["verification"]["float_graph_sqnr_db"] > 100
    else:
        with pytest.raises(etx.VerificationError, match="captured graph differs"):
            export(model, "int4-grouped")


def test_a_right_capture_is_recorded():
    checked = export(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8)).eval(), "int4-grouped").manifest["verification"]
    assert checked["float_graph_sqnr_db"] > 100 > checked["sqnr_db"]
