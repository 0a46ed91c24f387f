"""A large part of an output must not hide a wrong small one."""

import pytest
import torch
from torch.export import Dim

import etx
from etx.verification.error_stats import compare
from etx.verification.output_layout import OutputLayout
from etx.verification.parts import Parts

JOINED = {
    "cat": "torch.cat([x * 1e4, {}], -1)",
    "stack": "torch.stack([x * 1e4, {}])",
    "moved and reshaped": "torch.cat([x * 1e4, {}], 0).t().flatten()[1:] + 0",
    "nested": "torch.cat([torch.cat([x * 1e4, x * 2e4], 1), {}], 1)",
}


@pytest.mark.parametrize("form", JOINED.values(), ids=JOINED)
def test_each_piece_is_judged(on_backend, form):
    function = eval(f"lambda x: {form.format('x.sigmoid()')}")
    with pytest.raises(etx.VerificationError, match=r"(?s)output, in piece [12], has an SQNR of 20\.0 dB.*lowering"):
        on_backend(
            function, form.format("x.sigmoid() * 1.1"), torch.randn(6, 5), dynamic_shapes=({0: Dim("n", max=9)},)
        )


UNEVEN = (lambda x: torch.cat([x * 30, x]), "torch.cat([x * 30, x * 1.001])", torch.linspace(1, 2, 20))


def test_the_manifest_lists_the_parts(on_backend):
    found = on_backend(*UNEVEN)
    assert found["sqnr_db"] > 85
    listed = {part["name"]: round(part["sqnr_db"]) for part in found["outputs"][0]["parts"]}
    assert (listed["piece 0"], listed["piece 1"], found["coverage"]["parts"]) == (200, 60, len(listed))


def test_the_users_floor_holds_for_a_part_that_the_whole_hides(on_backend):
    with pytest.raises(etx.VerificationError, match="piece 1, .*floor 80"):
        on_backend(*UNEVEN, min_sqnr=80)


@pytest.mark.parametrize(
    ("function", "result", "message"),
    [
        (lambda x: x * torch.tensor([1e4] * 6 + [1, 1]), "x * torch.tensor([1e4] * 6 + [0, 0])", "channels 6 to 7"),
        (lambda x: x - 1e4 * (torch.arange(8) > 3), "x * 0 - 1e4 * (torch.arange(8) > 3)", "SQNR of 0.0 dB"),
        (lambda x: x.masked_fill(x > 1, -1e9), "x.masked_fill(x > 1, 0)", "the values far above the rest"),
        (lambda x: x + 1e4, "x * 0.5 + 1e4", "without its offset"),
        (lambda x: x + 30, "x.round().clamp(-1, 1) + 30", "collapsed to 3 values"),
    ],
    ids=["channels", "beside a mask", "the mask", "offset", "collapse"],
)
def test_what_the_whole_would_hide(on_backend, function, result, message):
    with pytest.raises(etx.VerificationError, match=message):
        on_backend(function, result, torch.randn(16, 8), min_sqnr=25 if "collapse" in message else None)


def parts(expected, actual=None):
    gathered = Parts([1])
    gathered.add_sample(expected, expected if actual is None else actual, OutputLayout())
    return [part.name for part in gathered.found()]


def test_what_is_weak_and_means_nothing_is_no_part():
    x = torch.randn(40, 32)
    assert parts(x) == []
    assert parts((x + 12 * (torch.arange(32) < 2)).softmax(1)) == []  # Unlikely classes.
    assert parts(x * torch.where(torch.arange(32) == 7, 1e-5, 1)) == []  # A dead channel.
    assert parts(torch.cat([x, (x - 2).relu() / 100], 1)) == []  # Mostly zero.
    assert parts(torch.tensor([[900.0, 3.0]])) == []  # Too few to tell from chance.
    assert parts(x * torch.tensor([1, 1, 1, 1e-3]).repeat(8)) == ["channels 3, 7 and those like them on axis 1"]


def test_a_few_values_are_right_where_the_model_has_clusters(on_backend):
    x = torch.randn(16, 8).sign() + torch.rand(16, 8) / 10
    assert on_backend(lambda x: (x * 9).tanh(), "(x * 9).tanh().mul(1e3).round() / 1e3", x, min_sqnr=30)["sqnr_db"] > 60


@pytest.mark.parametrize("mask", [-200, -1e4, -1e9, 1e12])
def test_masked_places_are_not_signal(mask):
    logits = torch.randn(4, 16)
    masked = mask * (torch.arange(16) >= 8)
    assert compare(logits + masked, logits * 1.1 + masked).sqnr_db == pytest.approx(20, abs=0.1)
