import platform

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx


def export(model, make, recipe="fp16", **arguments):
    samples = [(make(),) for _ in range(3)]
    return etx.export(model.eval(), samples[0], f"xnnpack/{recipe}", calibration=samples, **arguments).manifest


def declined(manifest):
    return " ".join(manifest["pass_notes"].get("xnnpack/half", ()))


def test_a_network_is_halved_inside_one_partition():
    torch.manual_seed(0)
    features = [
        nn.ConvTranspose2d(3, 3, 2),
        nn.Conv2d(3, 64, 3),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, 2, groups=64),
        nn.Conv2d(64, 128, 3, 2),
        nn.GELU(),
    ]
    model = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 512), nn.LayerNorm(512))
    manifest = export(model, lambda: torch.randn(1, 3, 16, 16), runner="executorch")
    assert manifest["bytes"] < 2.2 * sum(parameter.numel() for parameter in model.parameters())
    assert (manifest["delegation"]["partitions"], manifest["delegation"]["fallback"]) == (1, [])
    signature = manifest["methods"]["forward"]
    assert {spec["dtype"] for spec in (*signature["inputs"], *signature["outputs"])} == {"float32"}
    assert 45 < manifest["verification"]["sqnr_db"] < 90
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    assert ("--runner deploy/cortex-a76" in manifest["verification"]["note"]) == is_x86


@pytest.mark.parametrize(
    ("gain", "reason"),
    [(1e4, "1, 2: its values come too near to float16's largest"), (1e-5, "1, 2: its values are too small")],
)
def test_values_outside_its_range_stay_in_float32(gain, reason):
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4)))
    model[1].weight.data *= gain
    model[2].weight.data /= gain
    manifest = export(model, lambda: torch.randn(4, 32))
    assert declined(manifest).startswith(reason)
    assert manifest["pass_results"]["xnnpack/half"] == "changed"
    assert manifest["verification"]["sqnr_db"] > 50


def test_a_long_sum_of_like_terms_stays_in_float32():
    """In float16 it would stop growing at a quarter of its value, though not on this machine."""
    model = nn.Sequential(nn.Linear(16384, 8), nn.Linear(8, 8))
    model[0].weight.data.uniform_(0, 0.002)
    assert declined(export(model, lambda: torch.rand(2, 16384))) == "0: its sum would be lost in float16"


def test_an_epsilon_is_not_rounded_to_zero(module_of):
    model = module_of(lambda self, x: (self.layer(x).relu() + 1e-9).log(), layer=nn.Linear(16, 16, bias=False))
    assert export(model, lambda: torch.randn(4, 16), min_sqnr=20)["verification"]["status"] == "passed"


def test_a_mask_that_the_samples_do_not_use_stays_in_float32(module_of, tmp_path):
    def attend(self, x, keep):
        return (self.layer(x) @ x.mT + (1 - keep) * -1e9).softmax(-1) @ x

    model, x = module_of(attend, layer=nn.Linear(16, 16)), torch.randn(1, 8, 16)
    sample = x, torch.ones(1, 1, 8)
    program = etx.load(etx.export(model, sample, "xnnpack/fp16", calibration=[sample]).save(tmp_path / "a.pte"))
    torch.testing.assert_close(program(x, torch.zeros(1, 1, 8)), model(x, torch.zeros(1, 1, 8)), atol=0.02, rtol=0)


def test_keep_float_and_a_model_with_nothing_to_halve():
    manifest = export(nn.Sequential(nn.Linear(8, 8)), lambda: torch.randn(2, 8), keep_float=["0"])
    assert manifest["verification"]["sqnr_db"] > 100
    assert "nothing-quantized" in manifest["warning_codes"]


def test_the_survey_leaves_the_state_as_it_was(module_of, tmp_path):
    def step(self, x):
        self.total.add_(self.layer(x))
        return self.total * 1

    model, x = module_of(step, layer=nn.Linear(8, 8)), torch.randn(2, 8)
    model.register_buffer("total", torch.zeros(2, 8))
    program = etx.load(etx.export(model, (x,), "xnnpack/fp16", calibration=[(x,)]).save(tmp_path / "a.pte"))
    for _ in range(2):
        torch.testing.assert_close(program(x), model(x), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("cpu", "norm", "result"),
    [
        ("any", nn.LayerNorm, "unchanged"),
        ("cortex-a76", nn.LayerNorm, "changed"),
        ("cortex-a76", nn.Identity, "unchanged"),
    ],
)
def test_int8_attention_is_in_float16_only_where_that_is_cheaper_and_bounded(module_of, cpu, norm, result):
    def block(self, x):
        heads = self.projection(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.output(F.gelu(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))

    model = module_of(block, norm=norm(32), projection=nn.Linear(32, 96), output=nn.Linear(32, 32))
    arguments = {"options": {"cpu": cpu}, "skip_passes": ["common/smooth"], "verify": result == "changed"}
    manifest = export(model, lambda: torch.randn(1, 8, 32), "int8-dynamic", **arguments)
    assert manifest["pass_results"]["xnnpack/half"] == result
    assert not [entry for entry in manifest["delegation"]["fallback"] if "to_dim_order" in entry["op"]]
