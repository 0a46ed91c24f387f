"""The default floors of a quantized program, and how a program that misses one is mended."""

import re

import pytest
import torch
from torch import nn, randn

import etx

STATIC = "xnnpack/int8-static"


def mlp(width, outputs, bias=True):
    return nn.Sequential(nn.Linear(width, 32, bias=bias), nn.ReLU(), nn.Linear(32, outputs, bias=bias)).eval()


def outputs(result, model, samples):
    program = etx.Program(result.buffer, result.manifest)
    with torch.no_grad():
        return (torch.cat([run(*sample) for sample in samples]) for run in (model, program))


def decibels(signal, noise):
    return float(10 * (signal.square().sum() / noise.square().sum()).log10())


def flags_in(error):
    return {name.replace("-", "_"): float(value) for name, value in re.findall(r"--(m\S+) (-?[\d.]*\d)", error.remedy)}


def thermometer():
    model = mlp(8, 1)
    model[0].weight.data[:, 0] *= 1e-5
    model[2].weight.data *= 8
    model[2].bias.data += 68
    return model, [(torch.cat([3000 + 20 * randn(1, 1), randn(1, 7)], 1),) for _ in range(64)]


def test_a_regressor_with_an_offset_is_judged_around_its_mean_and_mended():
    model, samples = thermometer()
    result = etx.export(model, samples[0], STATIC, calibration=samples[:32])
    wanted, got = outputs(result, model, samples[32:])
    assert decibels(wanted - wanted.mean(), got - wanted) > 25
    assert "To keep the accuracy, these are left in float: 0." in result.manifest["notes"]
    assert result.manifest["verification"]["weakest_sample_db"] > 20


def test_a_column_with_an_offset_is_not_hidden_by_one_that_varies_more():
    model = mlp(8, 2)
    model[2].weight.data[1] *= 100
    model[2].bias.data[0] += 68
    samples = [(randn(1, 8),) for _ in range(64)]
    result = etx.export(model, samples[0], STATIC, calibration=samples[:32])
    wanted, got = (values[:, 0] for values in outputs(result, model, samples[32:]))
    assert decibels(wanted - wanted.mean(), got - wanted) > 20


@pytest.mark.parametrize("loud", [1, 6, 20])
def test_loud_samples_do_not_ruin_the_others(loud):
    model = mlp(16, 8, bias=False)
    samples = [(randn(2, 16) * (500 if 3 <= number < 3 + loud else 1),) for number in range(32)]
    result = etx.export(model, samples[0], STATIC, calibration=samples)
    for size in (1, 500):
        wanted, got = outputs(result, model, [(randn(2, 16) * size,) for _ in range(8)])
        assert decibels(wanted, got - wanted) > 25
    assert result.manifest["quantization"]["weight_share"] == 1


def test_only_the_layer_that_does_the_harm_is_left_in_float():
    layers = [nn.Linear(64, 64) for _ in range(6)]
    layers[2].bias.data[5] = 3000  # An outlier that the next layer does not read.
    layers[3].weight.data[:, 5] = 0
    model, samples = nn.Sequential(*layers).eval(), [(randn(4, 64),) for _ in range(40)]
    result = etx.export(model, samples[0], STATIC, calibration=samples[:32], skip_passes=["common/equalize"])
    wanted, got = outputs(result, model, samples[32:])
    assert decibels(wanted - wanted.mean(0), got - wanted) > 20
    assert result.manifest["quantization"]["weight_share"] == pytest.approx(5 / 6, abs=0.001)


def test_a_loss_that_many_layers_cause_is_refused_with_flags_that_work():
    model = nn.Sequential(*(nn.Conv1d(8, 8, 1, bias=False) for _ in range(4))).eval()
    samples = [(randn(1, 8, 4) * (500 if number == 3 else 1),) for number in range(16)]
    with pytest.raises(etx.VerificationError, match="under the floor of 10 dB in 15 of 16") as caught:
        etx.export(model, samples[0], STATIC, calibration=samples)
    assert caught.value.code == "quantization-loss"
    assert caught.value.inputs_path.exists()
    flags = flags_in(caught.value)
    checked = etx.export(model, samples[0], STATIC, calibration=samples, **flags).manifest["verification"]
    assert checked["min_sqnr_db"] == flags["min_sqnr"] <= checked["weakest_sample_db"] < 10


def test_a_floor_that_the_user_has_raised_is_not_mended():
    model, samples = mlp(16, 8), [(randn(2, 16),) for _ in range(16)]
    with pytest.raises(etx.VerificationError, match="floor 55 dB"):
        etx.export(model, samples[0], STATIC, calibration=samples, min_sqnr=55)


@pytest.mark.parametrize("outputs", [1, 2, 16])
def test_samples_that_lie_at_the_mean_are_no_alarm(outputs):
    model = nn.Linear(16, outputs).eval()
    samples = [(randn(1, 16) * (number != 5),) for number in range(200)]
    manifest = etx.export(model, samples[0], STATIC, calibration=samples, evaluation=samples).manifest
    assert manifest["verification"]["weakest_sample_db"] > 20
    assert not any("To keep the accuracy" in note for note in manifest["notes"])


def test_a_rare_class_among_probabilities_is_no_loud_sample():
    model = nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()).eval()
    model[0].weight.data.fill_(0.5)
    samples = [(randn(1, 8) / 4 + (2 if number == 3 else -2),) for number in range(32)]
    assert not etx.export(model, samples[0], STATIC, calibration=samples).manifest["notes"][1:]


def classifier_with_a_common_term():
    """The classes share nearly all of their weights, so that rounding leaves a good SQNR and a poor choice."""
    model = nn.Linear(64, 8, bias=False).eval()
    model.weight.data = randn(1, 64) * 4 + model.weight.data
    return model, [(randn(4, 64),) for _ in range(16)]


def test_a_classifier_that_mostly_disagrees_fails_in_int4_until_the_floor_is_lowered():
    model, samples = classifier_with_a_common_term()
    arguments = {"evaluation": samples, "recipe": "xnnpack/int4-per-channel"}
    with pytest.raises(etx.VerificationError, match=r"no near tie \(floor 80.0%\)") as caught:
        etx.export(model, samples[0], **arguments)
    flags = flags_in(caught.value)
    checked = etx.export(model, samples[0], **arguments, **flags).manifest["verification"]
    assert checked["min_agreement"] == flags["min_agreement"] <= checked["clear_agreement"] < 0.8
    assert etx.export(model, samples[0], **arguments, min_agreement=0).manifest["verification"]["min_agreement"] == 0


def test_the_later_places_of_a_ranking_do_not_count_against_a_classifier(module_of):
    model = module_of(lambda self, x: self.head(x).topk(10).indices, head=nn.Linear(64, 500))
    samples = [(randn(4, 64),) for _ in range(16)]
    with pytest.warns(etx.EtxWarning, match="agrees"):
        checked = etx.export(model, samples[0], STATIC, calibration=samples).manifest["verification"]
    assert (checked["status"], checked["top1_agreement"] < 0.8) == ("passed", True)


def test_near_ties_do_not_count_against_a_classifier():
    model = nn.Linear(64, 8).eval()
    model.weight.data[1] = model.weight.data[0] + randn(64) * 1e-5
    model.bias.data[:2] = 5
    samples = [(randn(4, 64),) for _ in range(16)]
    with pytest.warns(etx.EtxWarning, match="agrees"):
        checked = etx.export(model, samples[0], STATIC, calibration=samples).manifest["verification"]
    assert (checked["status"], checked["top1_agreement"] < 0.8) == ("passed", True)
