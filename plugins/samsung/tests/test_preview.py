"""Level 1: no SDK."""

import pytest
import torch
from torch import nn

import etx
from etx_plugin_samsung import SamsungTester

PREVIEW = "samsung/preview-a8w8"
IMAGE = (1, 4, 8, 8)


@pytest.mark.parametrize("per_channel", ["true", "false"])
def test_the_demo_is_verified_and_says_that_it_is_a_preview(cli, per_channel):
    outcome = cli("export", "demo:digits", "-r", PREVIEW, "-O", f"per_channel={per_channel}", "-o", "a.pte")
    assert "CPU preview" in outcome.out
    assert "not a program for the NPU" in outcome.out
    assert "ENN would take 8 of 8 operators, in 1 partition" in outcome.out
    manifest = cli("inspect", "a.pte", "--json").json
    assert (manifest["backend"]["preview"], manifest["warnings"], manifest["backends"]) == (True, [], [])
    assert 28 < manifest["verification"]["sqnr_db"] < 45


def test_boxes_and_scores_share_no_scale(module_of):
    model = module_of(lambda m, x: torch.cat([(y := m.layer(x)).sigmoid(), y * 640], -1), layer=nn.Linear(8, 4))
    samples = [(torch.randn(20, 8),) for _ in range(4)]
    (output,) = etx.export(model, samples[0], PREVIEW, calibration=samples).manifest["verification"]["outputs"]
    assert output["parts"][0]["name"] == "piece 0"
    assert output["parts"][0]["sqnr_db"] > 35


class Add(nn.Module):
    def forward(self, x):
        return x + x.flip(2)


LAYERS = {
    "convolution": nn.Conv2d(4, 6, 3, padding=1),
    "depthwise": nn.Conv2d(4, 4, 3, groups=4),
    "linear": nn.Linear(8, 5),
    "max pool": nn.MaxPool2d(2),
    "average pool": nn.AvgPool2d(2),
    "global pool": nn.AdaptiveAvgPool2d(1),
    "add": Add(),
    **{layer.__name__: layer() for layer in (nn.ReLU, nn.ReLU6, nn.Hardswish, nn.Hardsigmoid, nn.GELU, nn.Sigmoid)},
    "Tanh": nn.Tanh(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_operators(name):
    tester = SamsungTester(LAYERS[name], (torch.randn(IMAGE),), preview=True).quantize().export()
    tester.check("quantized_decomposed").to_edge_transform_and_lower().to_executorch()
    tester.run_method_and_compare_outputs(qtol=1).run_method_and_compare_outputs(atol=0.08, against_float=True)


def test_training():
    tester = SamsungTester(nn.Conv2d(4, 4, 1), (torch.randn(IMAGE),), preview=True).quantize(is_qat=True).export()
    tester.to_edge_transform_and_lower().to_executorch().run_method_and_compare_outputs(atol=0.08, against_float=True)


@pytest.mark.parametrize("per_channel", [True, False])
def test_large_convolutions_run_fast_and_give_the_same_numbers(per_channel):
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 1, 1))
    tester = SamsungTester(model, (torch.randn(1, 16, 24, 24),), preview=True, options={"per_channel": per_channel})
    tester.quantize().export().to_edge_transform_and_lower().check_node_count({"aten.convolution.default": 1})
    tester.to_executorch().run_method_and_compare_outputs(qtol=3)


def export(model, **arguments):
    samples = [(torch.randn(IMAGE),)]
    return etx.export(model, samples[0], PREVIEW, calibration=samples, **arguments).manifest


def test_the_forecast_names_the_modules_that_would_fall_back(module_of):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), module_of(lambda _, x: x.cumsum(1)), nn.Conv2d(4, 4, 1)).eval()
    manifest = export(model)
    forecast = manifest["backend"]["forecast"]
    assert forecast["partitions"] == 2
    assert forecast["fallback"] == [{"op": "aten.cumsum.default", "count": 1, "modules": ["1"]}]
    assert "cumsum (in 1)" in manifest["notes"][1]


def test_a_warning_about_alpha_and_the_pass_that_removes_it(module_of):
    mix = module_of(lambda _, x: torch.add(x, x.tanh(), alpha=3) - torch.rsub(x, 1, alpha=2))
    model = nn.Sequential(nn.Conv2d(4, 4, 1), mix).eval()
    with pytest.warns(etx.EtxWarning, match="aten.add.Tensor in 1 has alpha: it stays on the CPU"):
        export(model, skip_passes=["samsung/expand-alpha"])
    assert export(model)["warnings"] == []
