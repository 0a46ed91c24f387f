import math

import pytest
import torch

import etx
from etx.verification.error_stats import compare

RUNNER = """
import os

def load(program, method):
    def run(inputs):
        (x,) = inputs
        return {result}
    return run

@hook
def create_runner():
    return etx.Runner("simulator", load)
"""


def export(acme, result, **arguments):
    acme(RUNNER.format(result=result))
    return etx.export(torch.nn.ReLU(), (torch.randn(4, 10),), "acme/fp32", **arguments).manifest["verification"]


def test_a_plugins_runner_is_used(acme):
    found = export(acme, "[x.relu() * 1.0001]", evaluation=[(torch.randn(4, 10),) for _ in range(3)])
    assert (found["status"], found["runner"], found["samples"]) == ("passed", "simulator", 3)
    assert (found["data"], found["top1_agreement"]) == ("evaluation", 1)
    assert found["sqnr_db"] == pytest.approx(80, abs=0.1)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("[x.relu() * 1.01]", r"(?s)40\.0 dB \(floor 60 dB.*lowering fault"),
        ("[x.relu() / x.relu()]", "NaN or Inf"),
        ("[x.relu()[:1]]", r"\[1, 10\], and the model's .* \[4, 10\]"),
        ("[x.relu(), x]", "2 outputs"),
        ("os.abort()", r"crashed \(signal 6"),
        ("os._exit(7)", r"crashed \(exit code 7"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_wrong_or_crashing_program_fails(acme, result, message):
    with pytest.raises(etx.VerificationError, match=message):
        export(acme, result)


def test_floors_can_be_set(acme):
    assert export(acme, "[x.relu() * 1.01]", min_sqnr=30)["min_sqnr_db"] == 30


def test_a_floor_on_agreement(acme):
    with pytest.raises(etx.VerificationError, match="agrees with the float model on 0.0%"):
        export(acme, "[-x]", min_sqnr=-50, min_agreement=0.5)


NO_DEVICE = """
def load(program, method):
    raise etx.UnavailableError("No board is attached.")

@hook
def create_runner():
    return etx.Runner("board", load)
"""


def test_with_no_runner_the_status_is_unverified_and_a_floor_cannot_pass(acme):
    acme(NO_DEVICE)
    arguments = (torch.nn.ReLU(), (torch.randn(4),), "acme/fp32")
    with pytest.warns(etx.EtxWarning, match="No board"):
        assert etx.export(*arguments).manifest["verification"]["status"] == "unverified"
    with pytest.raises(etx.VerificationError, match="cannot be checked"):
        etx.export(*arguments, min_sqnr=20)


def test_each_export_gets_a_child_that_has_run_nothing(acme):
    acme("""
        loads = []

        def load(program, method):
            loads.append(method)
            return lambda inputs: [inputs[0].relu() * len(loads)]

        @hook
        def create_runner():
            return etx.Runner("counter", load)
    """)
    for _ in range(3):
        result = etx.export(torch.nn.ReLU(), (torch.randn(4),), "acme/fp32")
        assert result.manifest["verification"]["status"] == "passed"


def test_a_large_output_does_not_hide_a_wrong_small_one(acme, module_of):
    acme(RUNNER.format(result="[x * 1e6, x * 2e-6]"))
    with pytest.raises(etx.VerificationError, match="output_1"):
        etx.export(module_of(lambda _, x: (x * 1e6, x * 1e-6)), (torch.randn(8),), "acme/fp32")


def test_masked_values_must_match_and_do_not_count_as_signal():
    lowest = torch.finfo(torch.float32).min
    expected = torch.tensor([1.0, lowest, -math.inf, math.nan])
    assert compare(expected, torch.tensor([1.1, lowest, -math.inf, math.nan])).sqnr_db == pytest.approx(20, abs=0.01)
    assert compare(expected, torch.tensor([1.0, 0.0, -math.inf, math.nan])).sqnr_db < 0


@pytest.mark.parametrize("output", ["[x.relu() + (mask == 0)[..., None]]", "[x.relu() + (mask == 1)[..., None]]"])
def test_padded_positions_do_not_count_and_real_ones_do(acme, module_of, output):
    acme(RUNNER.format(result=output).replace("(x,) = inputs", "x, mask = inputs"))
    inputs = (torch.randn(2, 3, 4), torch.tensor([[1, 1, 0], [1, 0, 0]]))
    model = etx.Model(module_of(lambda _, x, mask: {"logits": x.relu()}), inputs, padding={"logits": "mask"})
    if "== 0" in output:
        assert etx.export(model, recipe="acme/fp32").manifest["verification"]["sqnr_db"] == 200
    else:
        with pytest.raises(etx.VerificationError, match="logits"):
            etx.export(model, recipe="acme/fp32")
