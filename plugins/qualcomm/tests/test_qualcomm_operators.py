"""The NPU runs each of these functions whole, and the simulator gives the right values.

Each function gets the module, an image, a sequence, tokens and a padding mask.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx


def sample(seed):
    generator = torch.Generator().manual_seed(seed)
    image, sequence = torch.randn(1, 8, 12, 12, generator=generator), torch.randn(1, 10, 64, generator=generator)
    return (
        image,
        sequence,
        torch.randint(0, 2000, (1, 10), generator=generator),
        (torch.arange(10) < 10 - seed % 6).long()[None],
    )


def _heads(s):
    return s.view(1, 10, 4, 16).transpose(1, 2)


class Cases(nn.Module):
    """Returns the results of the cases that ``names`` lists."""

    def __init__(self, names):
        super().__init__()
        torch.manual_seed(0)
        self.names = names
        self.conv, self.depthwise = nn.Conv2d(8, 16, 3, 2, 1), nn.Conv2d(8, 8, 5, padding=2, groups=8)
        self.grouped, self.same = nn.Conv2d(8, 8, 3, groups=2, dilation=2), nn.Conv2d(8, 8, 4, padding="same")
        self.transposed, self.conv1d = nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.Conv1d(10, 6, 3)
        self.linear, self.channels = nn.Linear(64, 32), nn.Linear(8, 8, bias=False)
        self.table, self.small_table = nn.Embedding(2000, 64), nn.Embedding(10, 64)
        self.layer_norm, self.rms_norm, self.group_norm = nn.LayerNorm(64), nn.RMSNorm(64, 1e-6), nn.GroupNorm(2, 8)
        self.batch_norm, self.prelu = nn.BatchNorm2d(8), nn.PReLU(8)
        self.encoder = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
        self.positions = nn.Parameter(torch.randn(1, 10, 64))
        for module in (self.layer_norm, self.rms_norm, self.group_norm, self.batch_norm, self.prelu):
            for parameter in module.parameters():
                nn.init.uniform_(parameter, -1, 2)
        self.eval()

    def forward(self, image, sequence, tokens, mask):
        return {name: CASES[name](self, image, sequence, tokens, mask) for name in self.names}


CASES = {
    "conv": lambda m, x, s, t, k: m.conv(x).relu(),
    "depthwise": lambda m, x, s, t, k: F.relu6(m.depthwise(x)),
    "grouped": lambda m, x, s, t, k: m.grouped(x),
    "same": lambda m, x, s, t, k: m.same(x),
    "transposed": lambda m, x, s, t, k: m.transposed(x),
    "conv1d": lambda m, x, s, t, k: m.conv1d(s),
    "linear": lambda m, x, s, t, k: m.linear(s),
    "channels_last": lambda m, x, s, t, k: m.channels(m.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2) + x,
    "table": lambda m, x, s, t, k: m.table(t),
    "small_table": lambda m, x, s, t, k: m.small_table(k) + m.positions,
    "layer_norm": lambda m, x, s, t, k: m.layer_norm(s),
    "plain_norm": lambda m, x, s, t, k: F.layer_norm(x, (12, 12)),
    "rms_norm": lambda m, x, s, t, k: m.rms_norm(s),
    "group_norm": lambda m, x, s, t, k: m.group_norm(x),
    "instance_norm": lambda m, x, s, t, k: F.instance_norm(x),
    "batch_norm": lambda m, x, s, t, k: m.batch_norm(x),
    "normalize": lambda m, x, s, t, k: F.normalize(s, dim=-1),
    "variance": lambda m, x, s, t, k: (s * m.positions).var(1),
    "prelu": lambda m, x, s, t, k: m.prelu(x),
    "leaky_relu": lambda m, x, s, t, k: F.leaky_relu(s, 0.2),
    **{
        name: lambda m, x, s, t, k, name=name: getattr(F, name)(s)
        for name in ("gelu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "elu", "softplus", "mish")
    },
    **{
        name: lambda m, x, s, t, k, name=name: getattr(torch, name)(s / 2)
        for name in ("abs", "neg", "exp", "sin", "cos")
    },
    **{
        name: lambda m, x, s, t, k, name=name: getattr(torch, name)(s * s + 0.5)
        for name in ("log", "sqrt", "rsqrt", "reciprocal")
    },
    "arithmetic": lambda m, x, s, t, k: (1 - s) * s[:, :1] - s / (s.abs() + 1),
    "extremes": lambda m, x, s, t, k: torch.maximum(s, m.positions) + torch.minimum(s, -s),
    "clamp": lambda m, x, s, t, k: s.clamp(min=-0.5) * s.clamp(-1, 2),
    "excitation": lambda m, x, s, t, k: (y := m.depthwise(x)) * F.adaptive_avg_pool2d(y, 1).sigmoid(),
    "max_pool": lambda m, x, s, t, k: F.max_pool2d(x, 3, 2, 1),
    "ceil_pool": lambda m, x, s, t, k: F.max_pool2d(x, 3, 2, ceil_mode=True),
    "avg_pool": lambda m, x, s, t, k: F.avg_pool2d(x, 3, 2, 1),
    "inner_pool": lambda m, x, s, t, k: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "ceil_avg_pool": lambda m, x, s, t, k: F.avg_pool2d(x, 5, 2, ceil_mode=True),
    "adaptive_pool": lambda m, x, s, t, k: F.adaptive_avg_pool2d(x, (5, 7)),
    "nearest": lambda m, x, s, t, k: F.interpolate(x, scale_factor=2.0),
    "bilinear": lambda m, x, s, t, k: F.interpolate(x, (20, 17), mode="bilinear"),
    "corners": lambda m, x, s, t, k: F.interpolate(x, (20, 17), mode="bilinear", align_corners=True),
    "pad": lambda m, x, s, t, k: F.pad(m.depthwise(x), (1, 2, -1, 3)),
    "circular": lambda m, x, s, t, k: F.pad(x, (1, 2, 0, 1), "circular"),
    "reflect": lambda m, x, s, t, k: F.pad(x, (1, 2, 2, 1), "reflect"),
    "cat": lambda m, x, s, t, k: torch.cat([x, m.depthwise(x) * 3], 1),
    "token": lambda m, x, s, t, k: torch.cat([m.positions[:, :1], s], 1) * 2,
    "slices": lambda m, x, s, t, k: s.chunk(2, -1)[1][:, 1::2] * s[:, -1, :32] + s[0, 0, 0],
    "roll": lambda m, x, s, t, k: m.depthwise(x).roll((2, -3), (2, 3)).flip(1),
    "repeat": lambda m, x, s, t, k: (s + 1).repeat(2, 1, 2),
    "shuffle": lambda m, x, s, t, k: F.pixel_shuffle(m.depthwise(x), 2),
    "windows": lambda m, x, s, t, k: (x + 1).view(2, 4, 3, 4, 2, 6).permute(0, 2, 4, 1, 5, 3).softmax(-1).flatten(3),
    "index": lambda m, x, s, t, k: (s + 1)[:, torch.tensor([3, 1, 1])],
    "sum": lambda m, x, s, t, k: x.sum((1, 3)) + x.amax(1).amin(1),
    "scalar": lambda m, x, s, t, k: s.abs().mean(),
    "softmax": lambda m, x, s, t, k: m.depthwise(x).softmax(1),
    "log_softmax": lambda m, x, s, t, k: s.log_softmax(-1),
    "product": lambda m, x, s, t, k: s @ s.flip(1).transpose(1, 2),
    "constant_product": lambda m, x, s, t, k: m.positions[0, :, :10] @ s[0],
    "masked_mean": lambda m, x, s, t, k: (s * k[..., None]).sum(1) / k.float().sum(1, keepdim=True).clamp(min=1e-3),
    "masked_fill": lambda m, x, s, t, k: s.masked_fill(~k.bool()[..., None], 0.5),
    "attention": lambda m, x, s, t, k: F.scaled_dot_product_attention(*[_heads(s)] * 3, k.bool()[:, None, None]),
    "causal": lambda m, x, s, t, k: F.scaled_dot_product_attention(*[_heads(s / 2)] * 3, is_causal=True),
    "added_mask": lambda m, x, s, t, k: (s[..., :10] + (1.0 - k[:, None].float()) * torch.finfo().min).softmax(-1),
    "filled_mask": lambda m, x, s, t, k: s[..., :10].masked_fill(k[:, None] == 0, -torch.inf).softmax(-1) @ s,
    "encoder": lambda m, x, s, t, k: m.encoder(s),
}

# QNN gets each of these wrong, or crashes, in the form that ExecuTorch would give it.
CASES |= {
    "pad_at_the_end": lambda m, x, s, t, k: F.max_pool2d(F.pad(x - 2, (0, 1, 0, 1)), 3, 2),
    "pad_before_a_pool": lambda m, x, s, t, k: F.avg_pool2d(F.pad(x, (0, 1, 0, 1)), 3, 2, 1, count_include_pad=False),
    "interleave": lambda m, x, s, t, k: (
        torch.stack([-(y := _heads(s * 2))[..., 1::2], y[..., ::2] + 1], -1).flatten(-2) * 2
    ),
    "product_of_clamps": lambda m, x, s, t, k: (s * 2).relu() * (s * 2).clamp(0, 1),
    "vanishing_exp": lambda m, x, s, t, k: (s.abs() * -30).exp(),
    "log_over_one": lambda m, x, s, t, k: (s.sigmoid() + 1).log(),
    "wide_log_softmax": lambda m, x, s, t, k: (s * 30).log_softmax(-1),
    "tiny_channel": lambda m, x, s, t, k: F.linear(s, m.linear.weight * torch.logspace(0, -6, 32)[:, None]),
}
NAMES = list(CASES)


def _hidden(k, number):
    """A padded query sees no key at all."""
    return torch.zeros(1, 10, 10).masked_fill((k[:, None] == 0) | (k[..., None] == 0), number)


WHOLE_ROWS = {
    "absorbed": lambda m, x, s, t, k: (s[..., :10] * 2 + _hidden(k, -1e9)).softmax(-1),
    "shifted": lambda m, x, s, t, k: (s[..., 10:20] * 2 + _hidden(k, -1e4)).softmax(-1),
    "lowest": lambda m, x, s, t, k: F.scaled_dot_product_attention(*[_heads(s)] * 3, _hidden(k, torch.finfo().min)),
    "infinite": lambda m, x, s, t, k: F.scaled_dot_product_attention(*[_heads(s)] * 3, _hidden(k, -torch.inf)),
}
CASES |= WHOLE_ROWS
SAMPLES = [sample(seed) for seed in range(6)]


def export(recipe, names, min_sqnr, **arguments):
    arguments |= {"calibration": SAMPLES, "evaluation": SAMPLES[1:3], "min_sqnr": min_sqnr}
    return etx.export(Cases(names), SAMPLES[0], f"qualcomm/{recipe}", **arguments).manifest


@pytest.mark.parametrize("names", [NAMES[: len(NAMES) // 2], NAMES[len(NAMES) // 2 :]], ids=["first", "second"])
@pytest.mark.parametrize(("recipe", "min_sqnr"), [("a16w8", 40), ("fp16", 50)])
def test_each_function_is_right_on_the_npu(recipe, min_sqnr, names):
    manifest = export(recipe, names, min_sqnr, skip_passes=["common/gptq"] * (recipe != "fp16"))
    assert manifest["verification"]["status"] == "passed"
    left = [entry for entry in manifest["delegation"]["fallback"] if "float16's largest" not in entry["reason"]]
    assert not left


@pytest.mark.parametrize(("recipe", "min_sqnr"), [("a16w8", 40), ("fp16", 50)])
def test_a_row_that_is_masked_throughout_is_as_in_pytorch(recipe, min_sqnr):
    manifest = export(recipe, list(WHOLE_ROWS), min_sqnr, skip_passes=["common/gptq"] * (recipe != "fp16"))
    assert manifest["verification"]["status"] == "passed"
    assert not [
        entry for entry in manifest["delegation"]["fallback"] if "softmax" in entry["op"] or "mm" in entry["op"]
    ]


def test_8_bits_are_right_too():
    names = ["conv", "depthwise", "transposed", "channels_last", "excitation", "cat", "pad", "product", "encoder"]
    manifest = export("int8", names, 25, skip_passes=["qualcomm/widths", "common/smooth", "common/equalize"])
    assert (manifest["delegation"]["partitions"], manifest["delegation"]["fallback"]) == (1, [])


def test_a_relu_of_an_input_is_not_dropped():
    samples = [item[:1] for item in SAMPLES]
    assert (
        etx.export(nn.ReLU(), samples[0], "qualcomm/int8", calibration=samples).manifest["verification"]["sqnr_db"] > 30
    )


def test_a_chip_without_products_of_16_bits_gets_a_second_factor_of_8():
    manifest = export("a16w8", ["attention", "layer_norm", "rms_norm", "group_norm"], 30, options={"soc": "SM8450"})
    assert (manifest["backend"]["htp_arch"], manifest["delegation"]["fallback"]) == ("v69", [])
