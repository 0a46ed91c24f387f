"""float16 is used only where the samples, or a norm, say how large the values get."""

import pytest
import torch
from torch import nn

import etx
from etx.graph.float16 import trials


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def export(tmp_path):
    def export(model, example, **arguments):
        return etx.load(etx.export(model.eval(), example, "xnnpack/fp16", **arguments).save(tmp_path / "a.pte"))

    return export


@torch.no_grad()
def decibels(model, program, *inputs):
    expected = model(*inputs).double()
    return float(10 * (expected.square().sum() / (program(*inputs) - expected).square().sum()).log10())


def is_halved(program):
    return program.manifest["pass_results"]["xnnpack/half"] == "changed"


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))


@pytest.mark.parametrize(
    ("make", "samples"), [(torch.zeros, 0), (torch.ones, 0), (torch.rand, 0), (torch.zeros, 3), (torch.ones, 3)]
)
def test_no_range_comes_from_an_example_or_from_constant_samples(export, make, samples):
    model = mlp()
    program = export(model, (make(1, 16),), calibration=[(make(1, 16),)] * samples or None)
    assert decibels(model, program, torch.rand(1, 16) * 2e5) > 100
    assert any("No sample shows the range of input" in note for note in program.manifest["notes"])


def test_integers_that_become_floats_have_no_range_either(export, module_of):
    model = module_of(lambda self, counts: self.net(counts.float()), net=mlp())
    program = export(model, (torch.zeros(1, 16, dtype=torch.int64),))
    assert decibels(model, program, torch.randint(200_000, (1, 16))) > 100


def test_only_what_the_constant_input_reaches_stays_in_float32(export, module_of):
    model = module_of(lambda self, x, state: self.first(x) + self.second(state), first=mlp(), second=mlp())
    samples = [(torch.randn(1, 16), torch.zeros(1, 16)) for _ in range(3)]
    program = export(model, samples[0], calibration=samples)
    assert is_halved(program)
    assert decibels(model, program, torch.randn(1, 16), torch.rand(1, 16) * 2e5) > 50


@pytest.mark.parametrize("gain", [1, 2e5])
def test_behind_a_norm_the_range_comes_from_noise(export, gain):
    model = nn.Sequential(nn.Linear(16, 64, bias=False), nn.LayerNorm(64), nn.Linear(64, 8))
    model[2].weight.data *= gain
    program = export(model, (torch.zeros(4, 16),), verify=False)
    assert is_halved(program) == (gain == 1)
    assert decibels(model, program, torch.randn(4, 16) * 2e5) > 45


def test_tokens_that_the_example_lacks_count(export):
    model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 16), nn.Linear(16, 8))
    model[0].weight.data[37] *= 5e3
    model[1].weight.data *= 100
    program = export(model, (torch.zeros(1, 4, dtype=torch.int64),))
    assert decibels(model, program, torch.tensor([[1, 37, 2, 3]])) > 45


def test_a_total_that_outgrows_the_samples_stays_in_float32(export, module_of):
    def step(self, x):
        self.total.add_(self.layer(x).abs())
        return self.head(self.total)

    model = module_of(step, layer=nn.Linear(8, 8), head=nn.Linear(8, 4))
    model.register_buffer("total", torch.zeros(1, 8))
    x = torch.randn(1, 8) * 300
    program = export(model, (x,), calibration=[(x,)] * 2)
    assert is_halved(program)
    assert min(decibels(model, program, x) for _ in range(600)) > 45


def test_a_late_and_larger_sample_counts_however_large_the_graph(export, monkeypatch):
    monkeypatch.setattr(trials, "_ENOUGH_VALUES", 100)
    model, samples = mlp(), [(torch.randn(4, 16) * (1e5 if number == 40 else 1),) for number in range(41)]
    assert decibels(model, export(model, samples[0], calibration=samples), *samples[-1]) > 45


def test_so_does_a_late_text_with_a_new_token(export, monkeypatch):
    """Its row is not among the largest, and only the layer after it makes much of it."""
    monkeypatch.setattr(trials, "_ENOUGH_VALUES", 100)
    model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 16), nn.Linear(16, 8))
    model[0].weight.data[:, 0] = 0
    model[0].weight.data[37] = torch.eye(16)[0] * 2
    model[1].weight.data[:, 0] = 5e4
    samples = [*((torch.randint(30, (1, 4)),) for _ in range(40)), (torch.tensor([[1, 37, 2, 3]]),)]
    assert decibels(model, export(model, samples[0], calibration=samples), *samples[-1]) > 45
