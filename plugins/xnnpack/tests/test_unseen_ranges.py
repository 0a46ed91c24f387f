"""Ranges that the calibration samples show, and real use leaves."""

import copy

import pytest
import torch
from torch import nn, rand, randn

import etx

STATIC = "xnnpack/int8-static"


def mlp(width, outputs):
    return nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, outputs))


def exported(model, sample, count=32, recipe=STATIC, **arguments):
    samples = [sample() for _ in range(count)]
    return etx.export(model, samples[0], recipe, calibration=samples, **arguments)


def later(result, model, calls):
    """The SQNR of the last of the calls."""
    program, model = etx.Program(result.buffer, result.manifest), copy.deepcopy(model)
    with torch.no_grad():
        wanted, got = [(model(*call), program(*call)) for call in calls][-1]
    return float(10 * (wanted.square().sum() / (wanted - got).square().sum()).log10())


def has_note(result, words):
    return any(words in note for note in result.manifest["notes"])


def test_a_recipe_that_calibrates_needs_samples_or_the_word_example():
    model, x = mlp(16, 8).eval(), (rand(1, 16),)
    with pytest.raises(etx.UsageError, match="--calibrate example") as caught:
        etx.export(model, x, STATIC)
    assert caught.value.code == "no-calibration-data"
    manifest = etx.export(model, x, STATIC, calibration="example").manifest
    assert (manifest["quantization"]["calibration"], manifest["warnings"]) == ("example", [])
    assert etx.export(model, x, "xnnpack/int8-dynamic").manifest["quantization"]["weight_share"] == 1


def test_the_word_example_for_one_method_does_not_cover_another():
    models, x = {name: mlp(4, 4).eval() for name in "ab"}, (rand(1, 4),)
    with pytest.raises(etx.UsageError, match="values in b on samples"):
        etx.export(models, {"a": x, "b": x}, STATIC, calibration={"a": "example"})


def test_the_word_example_on_the_command_line(cli, tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef net(): return torch.nn.Linear(4, 4), (torch.rand(1, 4),)")
    command = ["export", "net.py:net", "-r", STATIC, "-o", "a.pte", "--json"]
    cli(*command).assert_error(2, "--calibrate example")
    assert cli(*command, "--calibrate", "example").json["quantization"]["calibration"] == "example"
    (tmp_path / "example").mkdir()
    cli(*command, "--calibrate", "example").assert_error(2, "./example")


def running_total(self, x):
    return self.head(self.total.add_(self.linear(x).abs()))


def slow_average(self, x):
    return self.head(self.total.mul_(0.999).add_(0.001 * self.linear(x).abs()))


def random_walk(self, x):
    return self.head(self.total.add_(self.linear(x)))


def rare_events(self, x):
    return self.head(self.total.add_((x.amin() > 1) * self.linear(x).abs()) + self.linear(x))


def counted(self, x):
    self.total.add_(1)
    return self.head(self.linear(x) * self.total)


@pytest.mark.parametrize("forward", [running_total, slow_average, random_walk, rare_events, counted])
def test_state_that_can_grow_has_no_fixed_range(module_of, forward):
    total = torch.zeros(1, 8, dtype=torch.int64 if forward is counted else None)
    model = module_of(forward, linear=nn.Linear(4, 8), head=nn.Linear(8, 4, bias=False), total=total)
    result = exported(model, lambda: (randn(1, 4),))
    calls = [(rand(1, 4) + 1 if forward is rare_events else randn(1, 4),) for _ in range(600)]
    assert later(result, model, calls) > 20
    assert has_note(result, "the buffer total")
    assert result.manifest["quantization"]["weight_share"] == 1


def test_state_that_can_grow_has_no_fixed_range_in_training_either(module_of):
    model = module_of(running_total, linear=nn.Linear(4, 8), head=nn.Linear(8, 4), total=torch.zeros(1, 8))
    result = exported(model, lambda: (randn(1, 4),), options={"qat": True}, train=lambda net: net(randn(1, 4)))
    assert later(result, model, [(randn(1, 4),) for _ in range(300)]) > 20


def test_state_that_stays_in_its_range_is_quantized_as_before(module_of):
    def forward(self, x):
        window = torch.cat([self.last, x], 1)
        self.last.copy_(x)
        return self.head(window)

    result = exported(module_of(forward, head=mlp(8, 4), last=torch.zeros(1, 4)), lambda: (randn(1, 4),))
    assert not has_note(result, "No fixed range")


def test_state_that_another_method_makes_grow(module_of):
    total = torch.zeros(1, 4)
    add = module_of(lambda self, x: self.total.add_(x.abs()) + 0, total=total)
    read = module_of(lambda self, x: self.head(self.total + x), total=total, head=nn.Linear(4, 4, bias=False))
    x = (randn(1, 4),)
    samples = [[etx.Call("add", (randn(1, 4),)), etx.Call("read", (randn(1, 4),))] for _ in range(16)]
    result = etx.export({"add": add, "read": read}, {"add": x, "read": x}, STATIC, calibration=samples)
    program = etx.Program(result.buffer, result.manifest)
    with torch.no_grad():
        for _ in range(100):
            add(*x), program.method("add")(*x)
        torch.testing.assert_close(program.method("read")(*x), read(*x), rtol=0, atol=0.03 * float(total.max()))


@pytest.mark.parametrize("loud", [0, 1])
def test_a_branch_that_hardly_a_sample_takes_and_what_follows_it(module_of, loud):
    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cond(x.max() > 6, lambda v: self.high(v), lambda v: self.low(v), (x,)))

    model = module_of(forward, first=nn.Linear(8, 8), high=mlp(8, 8), low=mlp(8, 8), last=nn.Linear(8, 4))
    samples = [(randn(2, 8) * (7 if number < loud else 1),) for number in range(32)]
    result = etx.export(model, samples[-1], STATIC, calibration=samples)
    assert later(result, model, [(randn(2, 8) * 40,)]) > 25
    assert has_note(result, "too few samples take a branch")
    assert (result.manifest["verification"]["status"], result.manifest["warnings"]) == ("passed", [])


@pytest.mark.parametrize("steps", [1, 6])
def test_a_state_input_that_is_always_zero(module_of, steps):
    cell = nn.GRU(8, 32)
    cell.weight_hh_l0.data *= 4
    model = module_of(lambda self, x, h: self.head(self.cell(x, h)[0]), cell=cell, head=nn.Linear(32, 8, bias=False))
    result = exported(model, lambda: (randn(steps, 1, 8) / 4, torch.zeros(1, 1, 32)))
    assert later(result, model, [(randn(steps, 1, 8) / 4, randn(1, 1, 32).tanh())]) > 25
    assert has_note(result, "h is 0 in every sample")


@pytest.mark.parametrize(
    ("usual", "other"),
    [(torch.tensor(1.5), torch.tensor(9.0)), (torch.tensor(1), torch.tensor(9)), (torch.zeros(8), rand(8) * 50)],
)
def test_any_other_input_that_is_constant_in_the_samples(module_of, usual, other):
    model = module_of(lambda self, x, gain: self.head(x * (1 + gain)), head=mlp(8, 4))
    result = exported(model, lambda: (randn(4, 8), usual))
    assert later(result, model, [(randn(4, 8), other)]) > 25
