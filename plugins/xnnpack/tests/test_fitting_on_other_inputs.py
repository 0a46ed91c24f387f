"""A fit is not much worse than rounding on inputs unlike its samples, and still gains on those like them."""

import pytest
import torch
from torch import nn

import etx

FITTING = {"common/smooth", "common/equalize", "common/gptq"}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def compare(tmp_path):
    """Gives a function that has the SQNR on an input with rounding only, and with the fitting passes."""

    def compare(model, make, recipe):
        samples, name = [(make(),) for _ in range(24)], f"xnnpack/{recipe}"
        (own,) = (FITTING.intersection(spec.passes) for spec in etx.list_recipes() if spec.name == name)
        results = (
            etx.export(model.eval(), samples[0], name, calibration=samples, skip_passes=skipped, verify=False)
            for skipped in (sorted(own), [])
        )
        programs = [etx.load(result.save(tmp_path / f"{number}.pte")) for number, result in enumerate(results)]

        @torch.no_grad()
        def decibels(x):
            errors = [(program(x) - model(x)).square().sum() + 1e-30 for program in programs]
            return [float(10 * ((model(x).square().sum() + 1e-20) / error).log10()) for error in errors]

        return decibels

    return compare


def is_near(rounded, fitted):
    return fitted > min(rounded - 6, 40)


def two_linears(bias):
    return nn.Sequential(nn.Linear(128, 32, bias=bias), nn.Linear(32, 64, bias=bias))


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int4-grouped", "int4-per-channel", "int8-static-per-tensor"])
@pytest.mark.parametrize("bias", [False, True])
def test_inputs_without_the_samples_offset(compare, recipe, bias):
    decibels = compare(two_linears(bias), lambda: 5 + torch.rand(16, 128), recipe)
    for x in (0.1 * torch.rand(16, 128), 0.001 * torch.rand(16, 128), torch.zeros(16, 128), torch.rand(16, 128) - 0.5):
        assert is_near(*decibels(x))
    rounded, fitted = decibels(5 + torch.rand(16, 128))
    assert fitted > rounded + (10 if "int4" in recipe else -0.5)


def test_dark_pixels(compare, module_of):
    model = module_of(lambda self, x: self.net(x.float()), net=two_linears(True))
    decibels = compare(model, lambda: torch.randint(200, 256, (16, 128), dtype=torch.uint8), "int4-grouped")
    assert is_near(*decibels(torch.randint(3, (16, 128), dtype=torch.uint8)))


def test_a_row_for_padding_that_no_sample_has(compare):
    table = nn.Embedding(64, 128)
    table.weight.data = 5 + torch.rand(64, 128)
    table.weight.data[0] = 0
    decibels = compare(nn.Sequential(table, two_linears(True)), lambda: torch.randint(1, 64, (1, 16)), "int4-grouped")
    assert is_near(*decibels(torch.zeros(1, 16, dtype=torch.int64)))


def test_a_mean_that_a_norm_adds_to_every_input_still_moves(compare):
    model = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 64))
    model[0].bias.data[:2] += 200
    model[1].weight.data[:, :2] /= 100
    decibels = compare(model, lambda: 5 + torch.rand(16, 128), "int8-dynamic")
    for x in (5 + torch.rand(16, 128), 0.1 * torch.rand(16, 128)):
        rounded, fitted = decibels(x)
        assert fitted > rounded + 10
