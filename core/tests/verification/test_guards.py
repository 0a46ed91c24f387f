"""Branches on sizes that no sampled size would meet."""

import pytest
import torch
from torch.export import Dim

import etx
from etx_builtins.guards import shape_guards


@pytest.mark.parametrize(
    ("condition", "largest", "shape"),
    [
        (lambda h, w: h == 224, 1024, r"\[224, 11\]"),
        (lambda h, w: h * w == 196, 64, r"\[14, 14\]"),
        (lambda h, w: (h - 1) // 3 * 7 + w % 5 == 9000 * 7 // 3 + 4, 9999, r"\[900[123], \d+\]"),
        (lambda h, w: h * w == 997 * 1009, 1200, r"\[(997, 1009|1009, 997)\]"),
    ],
    ids=["one size", "a product", "a quotient", "two primes"],
)
def test_a_guard_is_solved(portable, module_of, condition, largest, shape):
    model = module_of(lambda _, x: x[:2, :2] * 2 if condition(*x.shape) else x[:2, :2] + 5)
    axes = {0: Dim.DYNAMIC(min=3, max=largest), 1: Dim.DYNAMIC(min=3, max=min(largest, 1200))}
    with pytest.raises(etx.VerificationError, match=f"x of shape {shape}") as raised:
        portable(model, (torch.zeros(9, 11),), dynamic_shapes=(axes,))
    assert raised.value.code == "wrong-capture"


def test_a_branch_behind_a_harmless_one(portable, module_of):
    def forward(_, x):
        if x.shape[0] % 2:
            return x + 1
        return x - 1 if x.shape[0] % 101 > 90 else x + 1

    with pytest.raises(etx.VerificationError, match=r"x of shape \[92\]"):
        portable(module_of(forward), (torch.randn(8),), dynamic_shapes=({0: Dim.DYNAMIC(min=3, max=301)},))


def test_a_guard_that_cannot_be_settled_is_refused(portable, module_of, monkeypatch):
    monkeypatch.setattr(shape_guards, "_BOX_POINTS", 16)
    monkeypatch.setattr(shape_guards, "_MOST_BOXES", 2)
    model = module_of(lambda _, x: x * 2 if x.shape[0] ** 2 % 4 == 3 else x + 5)
    with pytest.raises(etx.ExportError, match="too many sizes to prove") as raised:
        portable(model, (torch.randn(8),), dynamic_shapes=({0: Dim.DYNAMIC(min=2, max=200)},))
    assert raised.value.code == "unproved-guard"


@pytest.mark.parametrize(
    "odd",
    [lambda x: x.flip(1), lambda x: x[:, :40].sum(1, keepdim=True) - x.sum(1, keepdim=True) + x],
    ids=["nothing at the lowest size", "nothing near the example's"],
)
def test_a_false_guard_is_tried_at_several_sizes(portable, module_of, odd):
    model = module_of(lambda _, x: odd(x) if x.shape[1] % 2 else x * 1)
    with pytest.raises(etx.VerificationError, match=r"x of shape \[1, \d*[13579], 4\]") as raised:
        portable(model, (torch.randn(1, 12, 4),), dynamic_shapes=({1: Dim.DYNAMIC(min=1, max=64)},))
    assert raised.value.code == "wrong-capture"


def test_a_branch_inside_one_that_was_not_traced(portable, module_of):
    def forward(_, x):
        if x.shape[0] % 2:
            return x + 1 if x.shape[0] != 21 else x
        return x + 1

    with pytest.raises(etx.VerificationError, match=r"x of shape \[21\]"):
        portable(module_of(forward), (torch.randn(8),), dynamic_shapes=({0: Dim.DYNAMIC(min=2, max=40)},))
