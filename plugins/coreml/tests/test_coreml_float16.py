"""What float16 would ruin stays in float32 inside the partition, and the evaluator shows what happens otherwise."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")


def rows(*shape, count=4):
    return [(torch.randn(shape),) for _ in range(count)]


def overflowing(module_of):
    def forward(self, x):
        return self.last(self.squash(self.first(x)))

    squash = module_of(lambda self, x: (x.abs() + 12).exp().sum(-1, keepdim=True).log() * x)
    return module_of(forward, first=nn.Linear(8, 8), squash=squash, last=nn.Linear(8, 8))


def test_what_would_overflow_is_float32_in_the_same_partition(export, module_of):
    saved = export(overflowing(module_of), rows(4, 8))
    assert (saved.delegation["partitions"], saved.reasons) == (1, {})
    assert saved.manifest["verification"]["sqnr_db"] > 50
    assert {("linear", "FLOAT16"), ("exp", "FLOAT32")} <= set(saved.operations())
    (barred,) = saved.backend["neural_engine"]["barred"]
    assert (barred["reason"], barred["modules"]) == ("it is in float32", ["squash"])
    assert any("cannot run on the Neural Engine" in note and "squash" in note for note in saved.manifest["notes"])


def test_verification_sees_the_overflow_if_that_pass_is_skipped(export, module_of):
    with pytest.raises(etx.VerificationError):
        export(overflowing(module_of), rows(4, 8), skip_passes=["coreml/float16", "common/float16-range"])


def test_each_result_is_rounded_to_float16(export, module_of):
    model = module_of(lambda self, x, y: (x + y) - y)
    saved = export(model, [(torch.randn(4), torch.randn(4))] * 2, verify=False)
    results = saved.load()(torch.tensor([1, 0.25, 3, 60000]), torch.tensor([2048, 1024, 2048, 60000.0]))
    assert results.tolist() == [0, 0, 4, math.inf]


def test_keep_float_means_float32_and_no_integers(export):
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    saved = export(model.eval(), rows(2, 32), "int8", keep_float=["2"])
    assert (saved.delegation["partitions"], saved.manifest["quantization"]["weight_share"]) == (1, 0.5)
    assert [dtype for name, dtype in saved.operations() if name == "linear"] == ["FLOAT16", "FLOAT32"]


def test_without_samples_an_input_of_unknown_range_stays_in_float32(export):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    saved = export(model.eval(), rows(2, 8), calibration=None)
    assert [dtype for name, dtype in saved.operations() if name == "linear"] == ["FLOAT32", "FLOAT16"]
    assert any("--calibrate" in note for note in saved.manifest["notes"])


def test_layers_that_are_alike_keep_their_own_precision(export):
    """A deep model is converted to the Edge dialect one form of layer at a time."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), *(nn.Tanh() for _ in range(30))) for _ in range(14)))
    saved = export(model.eval(), rows(2, 4), keep_float=["5"], verify=False)
    assert [
        index for index, x in enumerate(x for x in saved.operations() if x[0] == "linear") if x[1] == "FLOAT32"
    ] == [5]


MASKS = {
    "boolean": lambda shown: shown,
    "infinite": lambda shown: torch.zeros(shown.shape).masked_fill(~shown, -math.inf),
    "shifted": lambda shown: (1 - shown.float()) * -10_000,
    "lowest": lambda shown: (1 - shown.float()) * torch.finfo(torch.float32).min,
}


@pytest.mark.parametrize(("recipe", "kind"), [*(("fp16", kind) for kind in MASKS), ("fp32", "infinite")])
def test_padding_and_fully_masked_rows(export, module_of, sqnr, recipe, kind):
    def forward(self, x, shown):
        query, key, value = self.project(x).view(2, 5, 8, 4).transpose(1, 2).split([4, 2, 2], 1)
        return F.scaled_dot_product_attention(query, key, value, MASKS[kind](shown[:, None]), enable_gqa=True)

    model, everything = module_of(forward, project=nn.Linear(8, 32)), torch.ones(2, 5, 5, dtype=torch.bool)
    saved = export(model, [(x, everything) for (x,) in rows(2, 5, 8)], recipe)
    assert (saved.delegation["partitions"], saved.reasons) == (1, {})
    if recipe == "fp16":
        assert {("matmul", "FLOAT16"), ("softmax", "FLOAT16")} <= set(saved.operations())
    x, shown = torch.randn(2, 5, 8) * 2, everything.clone()
    shown[0, :, 3:] = shown[0, 4] = shown[1] = False
    expected, actual = model(x, shown), saved.load()(x, shown)
    assert sqnr(expected, actual) > 50
    assert torch.equal(actual == 0, expected == 0)


def test_norms_of_large_and_of_zero_values(export, module_of, sqnr):
    def forward(self, x):
        return self.rms(x), self.group(x), F.normalize(x, dim=-1), x.log_softmax(-1)

    model = module_of(forward, rms=nn.RMSNorm(64, 1e-6), group=nn.GroupNorm(2, 4))
    saved = export(model, [(x * 100,) for (x,) in rows(2, 4, 64)])
    assert saved.backend["neural_engine"]["barred"] == []
    x = torch.randn(2, 4, 64) * 400
    x[1] = 0
    assert min(map(sqnr, model(x), saved.load()(x))) > 50


def test_positions_and_angles_stay_exact(export, module_of, sqnr):
    def forward(self, x, positions):
        return self.layer(x) * (positions[:, None] * self.rates).cos()

    model = module_of(forward, layer=nn.Linear(8, 8), rates=torch.rand(8))
    saved = export(model, [(x, torch.arange(3)) for (x,) in rows(3, 8)])
    later = torch.randn(3, 8), torch.arange(5001, 5004)
    assert sqnr(model(*later), saved.load()(*later)) > 50
    assert ("linear", "FLOAT16") in saved.operations()


def test_the_errors_of_a_kernel_cancel():
    from etx_plugin_coreml.lowering import kernels

    weight = torch.randn(16, 16, 3, 3)
    rounded = kernels._rounded(weight)
    assert torch.equal(rounded, rounded.half().float())
    ours, nearest = ((x - weight).sum((2, 3)).square().sum() for x in (rounded, weight.half().float()))
    assert ours < nearest / 2
