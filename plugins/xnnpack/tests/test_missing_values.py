"""A model that looks for NaN or Inf finds them where eager PyTorch does."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx
from etx.graph import nan_checks
from etx_builtins.guards import missing_values


def filled(x):
    return x.nan_to_num(0.0, 1.0, -1.0)


def export(model, shape, recipe="fp32", **arguments):
    samples = [(torch.rand(shape) + 0.5,) for _ in range(8)]
    result = etx.export(model, samples[0], f"xnnpack/{recipe}", calibration=samples, **arguments)
    return result.manifest, etx.Program(result.buffer, result.manifest)


def with_gaps(shape):
    x = torch.rand(shape) + 0.5
    places = torch.tensor([0, x.numel() // 3, x.numel() // 3 + 1, x.numel() // 2, x.numel() - 1])
    x.view(-1)[places] = torch.tensor([math.nan, math.inf, math.inf, -math.inf, 0])
    return x


def test_every_kind_of_check(module_of):
    def forward(_, x):
        ways = [x.log(), F.max_pool2d(x, 2), F.avg_pool2d(x, 2), x.relu() * 2, (x + x).sigmoid(), x / x, x.sign()]
        ways += [F.max_pool2d(x.flip(-1, -2), 2), x**0.5]
        y = x.sqrt() + 1
        checks = [y.isnan(), y.isinf(), y.isfinite(), y != y, y == math.inf, y.nansum(-1), y.fmax(x)]
        return [*map(filled, ways), *checks]

    model, x = module_of(forward), with_gaps((1, 2, 4, 4))
    torch.testing.assert_close(export(model, x.shape)[1](x), model(x), equal_nan=True)


@pytest.mark.parametrize("recipe", ["fp32", "fp16", "int8-dynamic", "int8-static", "int4-grouped"])
def test_before_and_after_a_linear(module_of, recipe):
    def forward(self, x):
        y = self.first(x.log())
        return self.second(filled(x.log()).clamp(-0.6, 0.4)), y.isnan(), y == math.inf, filled(y)

    model, x = module_of(forward, first=nn.Linear(32, 8), second=nn.Linear(32, 8)), with_gaps((6, 32))
    manifest, program = export(model, x.shape, recipe)
    assert not {"aten::addmm.out", "aten::mm.out", "aten::linear.out"} & set(manifest["operators"])
    torch.testing.assert_close(program(x), model(x), rtol=0, atol=1e-5 if recipe == "fp32" else 0.1)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 6, 1)),
        lambda: nn.Conv2d(4, 8, 2, groups=2),
        lambda: nn.ConvTranspose2d(4, 6, 2, 2),
        lambda: nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6)),
        lambda: nn.Sequential(nn.Flatten(1, 2), nn.GRU(6, 5, batch_first=True)),
    ],
    ids=["block", "groups", "transposed", "norm", "loop"],
)
def test_through_layers(module_of, layer):
    model, x = module_of(lambda self, x: filled(self.layer(x)[0]), layer=layer()), with_gaps((1, 4, 6, 6))
    x.view(-1)[0] = 1
    x.view(-1)[100] = math.nan
    manifest, program = export(model, x.shape)
    assert "aten::convolution.out" not in manifest["operators"]
    torch.testing.assert_close(program(x), model(x))


def test_inside_a_branch(module_of):
    def forward(_, x):
        return torch.cond(x[0, 1, 1] > 0, lambda v: filled(F.max_pool2d(v, 2)), lambda v: v[:, :2, :2] * 2, (x * 2,))

    model, x = module_of(forward), with_gaps((1, 4, 4))
    x[0, 1, 1], x[0, 3, 3] = 1, math.nan
    torch.testing.assert_close(export(model, x.shape)[1](x), model(x))


def test_through_state(module_of):
    def forward(self, x):
        y = filled(self.last) + 1
        self.last.copy_(x.log() * 2)
        return y

    model, x = module_of(forward, last=torch.zeros(16)), with_gaps(16)
    _, program = export(model, 16)
    for _ in range(2):
        torch.testing.assert_close(program(x), model(x))


@pytest.mark.parametrize("recipe", ["fp32", "int8-static"])
def test_a_probe_finds_a_nan_that_is_lost(module_of, monkeypatch, recipe):
    monkeypatch.setattr(missing_values, "protect", lambda program, *_: (program, 0))
    model = module_of(lambda self, x: self.linear(F.max_pool2d(x, 2).nan_to_num()), linear=nn.Linear(4, 4))
    with pytest.raises(etx.VerificationError, match="probe with (one )?nan"):
        export(model, (1, 1, 4, 8), recipe)


def test_only_what_can_pass_a_nan_on_leaves_the_delegate(module_of):
    def forward(self, ids):
        x = self.linear(self.table(ids))
        x = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        return (x @ x.T / 2).masked_fill(ids == 0, -math.inf).softmax(-1).nan_to_num() @ x

    model = module_of(forward, table=nn.Embedding(9, 8), linear=nn.Linear(8, 8))
    result = etx.export(model, (torch.tensor([3, 8, 5, 0]),), "xnnpack/fp32")
    assert not {"aten::addmm.out", "aten::div.out", "aten::mul.out"} & set(result.manifest["operators"])
    assert not etx.Program(result.buffer, result.manifest)(torch.zeros(4, dtype=torch.long)).any()


def test_decomposed_attention_is_no_check():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(1, 4, 8)
    program = torch.export.export(model, (x,)).run_decompositions()
    assert any("-inf" in str(node.args) for node in program.graph.nodes)
    assert not nan_checks.checks_in(program)


def test_samples_may_have_the_gaps_that_the_model_looks_for(module_of):
    layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
    model = module_of(lambda self, x: self.layers(x.nan_to_num(-9.0)), layers=layers)
    *samples, (x,) = [(nan_checks.with_gaps(torch.randn(4, 16)).roll(number),) for number in range(17)]
    result = etx.export(model, samples[0], "xnnpack/int8-static", calibration=samples)
    wanted = model(x).detach()
    assert (etx.Program(result.buffer, result.manifest)(x) - wanted).norm() < wanted.norm() / 20
    assert not any("No fixed range" in note for note in result.manifest["notes"])
