"""Outputs and inputs that the whole output's SQNR, on the samples alone, would pass."""

import contextlib
import importlib.metadata
import math

import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import etx
from etx_builtins.precision import mending, mixed_ranges
from etx_plugin_arm.passes import stable_forms


def decibels(expected, actual):
    return 10 * math.log10(expected.detach().square().sum() / (expected.detach() - actual).square().sum())


ENDINGS = {
    "boxes and scores": lambda y: torch.cat([y[..., 8:].sigmoid(), y[..., :8] * 640], -1),
    "a mask of -1e4": lambda y: y - 1e4 * (torch.arange(16) >= 8),
    "a mask of -1e9": lambda y: y.masked_fill(torch.arange(16) >= 8, -1e9),
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_small_values_keep_a_scale_of_their_own(export, module_of, monkeypatch, ending):
    model, x = module_of(lambda self, x: ending(self.layer(x)), layer=nn.Linear(16, 16)), torch.randn(20, 16)
    result = export(model, (20, 16))
    assert decibels(model(x)[:, :8], etx.Program(result.buffer, result.manifest)(x)[:, :8]) > 25
    assert result.manifest["quantization"]["weight_share"] == 1
    monkeypatch.setattr(mixed_ranges, "in_float", lambda model, **_: set())
    monkeypatch.setattr(mending, "_mended", lambda *_: None)  # So that verification's verdict is seen.
    with pytest.raises(etx.VerificationError, match="quantization loss"):
        export(model, (20, 16))


def test_log_softmax_of_large_logits(export, module_of, monkeypatch):
    model, x = module_of(lambda _, x: x.log_softmax(-1)), 30 * torch.randn(4, 50)
    result = export(model, (4, 50), "tosa-fp32")
    torch.testing.assert_close(etx.Program(result.buffer, result.manifest)(x), model(x))
    monkeypatch.setattr(stable_forms, "use_stable_forms", lambda method, program: program)
    is_mended = not importlib.metadata.version("executorch").startswith("1.5.")
    with contextlib.nullcontext() if is_mended else pytest.raises(etx.VerificationError, match="is -inf"):
        export(model, (4, 50), "tosa-fp32")


SIZES = st.integers(1, 9)


def test_the_stable_form_keeps_the_results(holds, module_of):
    def build(draw):
        axis = draw(st.integers(-2, 1))
        return module_of(lambda _, x: x.log_softmax(axis)), (draw(SIZES), draw(SIZES))

    holds(lambda program, _: stable_forms.use_stable_forms("forward", program), build)


def test_a_fused_chain_keeps_the_results(holds, module_of):
    links = [torch.sigmoid, F.softplus, F.hardswish, lambda x: x * x.tanh(), lambda x: torch.where(x > 0, x, x / 4) - 2]

    def build(draw):
        first, second = (draw(st.sampled_from(links)) for _ in range(2))
        return module_of(lambda _, x: second(first(x))), (draw(SIZES), draw(SIZES))

    holds("arm/fuse-activations", build, recipe="arm/tosa-int8")
