import pytest
import torch
from torch import nn

import etx

FLOAT_LAYERS = {"aten::convolution.out", "aten::addmm.out", "aten::mm.out", "aten::linear.out"}


def separable(channels, filters, stride=1, activation=nn.ReLU):
    return [
        *(nn.Conv2d(channels, channels, 3, stride, 1, groups=channels, bias=False), nn.BatchNorm2d(channels)),
        *(activation(), nn.Conv2d(channels, filters, 1, bias=False), nn.BatchNorm2d(filters), activation()),
    ]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def keyword_spotter():
    stem = [nn.Conv2d(1, 16, (10, 4), 2, (5, 1)), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout()]
    return nn.Sequential(*stem, *separable(16, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 12))


def mobilenet():
    block = Residual(nn.Conv2d(16, 32, 1), nn.ReLU6(), *separable(32, 16, 1, nn.ReLU6)[:-1])
    body = [nn.Conv2d(3, 8, 3, 2, 1), nn.Hardswish(), *separable(8, 16, 2, nn.ReLU6), block]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def autoencoder():
    sizes = [(64, 32), (32, 8), (8, 32)]
    layers = [layer for a, b in sizes for layer in (nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(32, 64))


def image_autoencoder():
    encoder = [nn.Conv2d(1, 8, 4, padding="same"), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU()]
    decoder = [nn.ConvTranspose2d(8, 8, 3, 2, 1, 1), nn.ReLU(), nn.ConvTranspose2d(8, 1, 2, 2), nn.Sigmoid()]
    return nn.Sequential(*encoder, *decoder)


def signal_autoencoder():
    encoder = [nn.Conv1d(3, 8, 5, padding="same"), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(8, 8, 3, 1, 2, 2)]
    return nn.Sequential(*encoder, nn.Hardtanh(-0.1, 0.3), nn.ConvTranspose1d(8, 3, 3, 2, 1, 1))


@pytest.mark.parametrize(
    ("make", "shape", "core"),
    [
        (keyword_spotter, (1, 1, 49, 10), "m4"),
        (mobilenet, (1, 3, 32, 32), "m55"),
        (image_autoencoder, (1, 1, 16, 16), "m7"),
        (signal_autoencoder, (1, 3, 32), "m33"),
        (keyword_spotter, (1, 1, 49, 10), "m55"),
        (mobilenet, (1, 3, 32, 32), "m4"),
        *((autoencoder, (1, 64), core) for core in ("m4", "m55", "m85")),
    ],
)
def test_every_layer_runs_on_cmsis_nn(export, make, shape, core):
    torch.manual_seed(0)
    manifest = export(make().eval(), shape, f"cortex-{core}-int8").manifest
    assert not FLOAT_LAYERS & set(manifest["operators"])
    assert manifest["verification"]["sqnr_db"] >= 20
    assert "Python forms" in manifest["verification"]["note"]
    assert manifest["backend"]["core"] == f"cortex-{core}"
    assert manifest["estimates"]["flash_bytes"] == manifest["bytes"]
    assert manifest["estimates"]["sram_bytes"] >= 4 * torch.Size(shape).numel()
    assert manifest["delegation"]["delegated_ops"] > len(manifest["delegation"]["fallback"])
    assert set(manifest["warning_codes"]) <= {"low-accuracy"}  # Of random weights, whose outputs are near ties.


def test_products_and_clamps_take_any_kernels_result_for_int8(export, module_of):
    def attend(self, x):
        scores = self.queries(x).tanh() @ self.keys(x).transpose(1, 2).relu()
        return ((scores / 4).softmax(-1) @ self.values(x)).tanh().clamp(max=0.2)

    torch.manual_seed(0)
    model = module_of(attend, **{name: nn.Linear(16, 16) for name in ("queries", "keys", "values")})
    manifest = export(model, (1, 8, 16), "cortex-m55-int8").manifest
    assert manifest["verification"]["sqnr_db"] > 28
    assert "cortex_m::quantized_batch_matmul.out" in manifest["operators"]


def test_a_layer_in_float_is_named_and_has_portable_kernels(export):
    layers = [nn.Conv2d(4, 4, 3), nn.ConvTranspose2d(4, 4, 2, groups=2), nn.Conv2d(4, 4, 1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(196, 16), nn.SiLU(), nn.Hardsigmoid()).eval()
    manifest = export(model, (1, 4, 8, 8), "cortex-m4-int8", keep_float=["4", "5"]).manifest
    warnings = [
        text for text, code in zip(manifest["warnings"], manifest["warning_codes"], strict=True) if "arm" in code
    ]
    assert len(warnings) == 2
    assert "aten.convolution.default in 1:" in " ".join(warnings)
    assert "aten.mm.default in 4:" in " ".join(warnings)
    assert "aten::linear.out" not in manifest["operators"]


def test_integer_inputs_and_outputs_fit_a_budget_that_floats_do_not(export, tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU()).eval(), torch.randn(1, 3, 32, 32)
    with pytest.raises(etx.VerificationError, match="does not fit in an SRAM budget of 10240 bytes") as failure:
        export(model, x, "cortex-m55-int8", options={"sram_budget": "10KiB"})
    assert "quantized_io" in failure.value.remedy
    result = export(model, x, "cortex-m55-int8", options={"sram_budget": "10KiB", "quantized_io": True})
    assert 3 * 32 * 32 < result.manifest["estimates"]["sram_bytes"] <= 10240
    assert not [name for name in result.manifest["operators"] if "quantize_per_tensor" in name]
    torch.testing.assert_close(etx.load(result.save(tmp_path / "a.pte"))(x), model(x), atol=0.1, rtol=0)


def test_a_program_is_for_one_kind_of_core(export):
    model, x = nn.Linear(16, 16), torch.randn(4, 16)
    dsp, helium = (export(model, x, f"cortex-{core}-int8", verify=False) for core in ("m4", "m55"))
    assert dsp.buffer != helium.buffer
    assert "Cortex-M55 alone" in " ".join(helium.manifest["notes"])


def test_what_ethos_u_leaves_runs_on_cmsis_nn(export):
    layers = [nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(64, 32), nn.ReLU(), nn.Tanh()).eval()
    result = export(model, (1, 4, 8, 8), "ethos-u55-int8", keep_on_cpu=["[23678]"], options={"core": "cortex-m55"})
    assert "cortex_m::quantized_conv2d_nhwc.out" in result.manifest["operators"]
    assert not FLOAT_LAYERS & set(result.manifest["operators"])
    assert result.manifest["verification"]["sqnr_db"] > 25
    assert result.manifest["backend"]["core"] == "cortex-m55"
    assert not result.manifest["warnings"]


def test_a_streaming_model_keeps_its_state(export, module_of):
    """With a padded pooling of a line, and a hardswish that follows no layer and so has no kernel."""

    def step(self, x):
        x = self.pool(self.layer(x))
        return nn.functional.hardswish(x + self.memory.mean.mul_(0.5).add_(x))

    memory = module_of(None, mean=torch.zeros(2, 6, 8))
    model = module_of(step, layer=nn.Conv1d(4, 6, 1), pool=nn.AvgPool1d(3, 1, 1), memory=memory)
    checked = export(model, (2, 4, 8), "cortex-m4-int8").manifest["verification"]
    assert checked["sqnr_db"] > 25
    assert checked["coverage"]["calls"] >= 8
