"""Each model that is refused, the line that the error names, and the same model with the error's remedy applied."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import etx

X = torch.tensor([0.5, -1.0, 2.0, 3.0, 1.0, 0.25])
COUNTS = torch.tensor([2, 0, 1, 2])
GRU = nn.GRU(1, 3)
PASSES = ["common/missing-kernels"]
LENGTH = {"dynamic_shapes": {"x": {0: Dim("length", max=12)}}}


def branch(x):
    if x.sum() > 0:  # refused
        return x * 2
    return -x.sum()


def halving(x):
    while x.abs().max() > 0.5:  # refused
        x = x / 2
    return x


def endless(x):
    return torch.while_loop(lambda x: x.abs().max() > 0.5, lambda x: (x / 2,), (x,))[0]  # refused


def counted(x):
    def goes_on(step, x):
        return (x.abs().max() > 0.5) & (step < 100)

    return torch.while_loop(goes_on, lambda step, x: (step + 1, x / 2), (torch.tensor(0), x))[1]


def number(x):
    return x * [1, 2, 3, 4, 5, 6][int(x.argmax())]  # refused


def numpy(x):
    return torch.from_numpy(np.tanh(x.numpy()))  # refused


def packed(x):
    lengths = (x[None] != 0).sum(1)
    return GRU(nn.utils.rnn.pack_padded_sequence(x[:, None, None], lengths))[1]  # refused


def stepping(x):
    total = x.new_zeros(1)
    for step in range(x.shape[0]):  # refused
        total = total / 2 + x[step]
    return total


def stepping_in_a_loop(x):
    def body(step, total):
        return step + 1, total / 2 + x.index_select(0, step[None])

    return torch.while_loop(lambda step, _: step < x.shape[0], body, (torch.tensor(0), x.new_zeros(1)))[1]


def durations(x):
    return torch.arange(4.0).repeat_interleave(x)  # refused


def classes(x):
    return nn.functional.one_hot(x)  # refused


def counts(x):
    return x.bincount()  # refused


def bounded(function, axis):
    def call(x):
        result = function(x)
        torch._check(result.shape[axis] <= 1000)
        return result

    return call


CASES = {
    "where": (branch, X, "decides by", "torch.where", lambda x: torch.where(x.sum() > 0, x * 2, -x.sum()), {}),
    "cond": (
        branch,
        X,
        "decides by",
        "torch.cond",
        lambda x: torch.cond(x.sum() > 0, lambda: x * 2, lambda: -x.sum().repeat(6)),
        {},
    ),
    "loop": (halving, X, "loops as often", "& (step < 100)", counted, {}),
    "no bound": (endless, X, "no bound", "& (step < 100)", counted, {}),
    "number": (number, X, "Python number", "index with it", lambda x: x * torch.arange(1, 7)[x.argmax()[None]], {}),
    "numpy": (numpy, X, "NumPy", "torch's function", torch.tanh, {}),
    "packed": (packed, X, "packed sequence", "without packing", lambda x: GRU(x[:, None, None])[1], LENGTH),
    "steps": (stepping, X, "fixes an axis", "torch.while_loop", stepping_in_a_loop, LENGTH),
    "size": (durations, COUNTS, "no upper bound", "torch._check", bounded(durations, 0), {}),
    "classes": (classes, COUNTS, "no upper bound", "torch._check", bounded(classes, 1), {}),
    "counts": (counts, COUNTS, "no upper bound", "torch._check", bounded(counts, 0), {}),
}


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList([GRU])

    def forward(self, x):
        return self.function(x)


def refusal(function, *inputs, **arguments):
    with pytest.raises(etx.EtxError) as raised:
        etx.export(Model(function), inputs, etx.ExportRecipe(), passes=PASSES, **arguments)
    assert re.search(r"test_remedies.py, line [0-9]+: `.*# refused`", raised.value.cause)
    assert not re.search(r"\b[us][0-9]+\b", str(raised.value))
    return raised.value


@pytest.mark.parametrize(("function", "x", "cause", "remedy", "mended", "arguments"), CASES.values(), ids=CASES)
def test_the_remedy_works(portable, capfd, function, x, cause, remedy, mended, arguments):
    error = refusal(function, x, **arguments)
    assert "def forward" not in capfd.readouterr().err
    assert cause in error.cause
    assert remedy in error.remedy
    _, program = portable(Model(mended), (x,), passes=PASSES, **arguments)
    for other in (x, x.flip(0), -x if x.is_floating_point() else x.roll(1)):
        torch.testing.assert_close(found := program(other), function(other).expand_as(found))


def test_a_step_with_no_kernel_is_done_outside(portable, module_of):
    def inverse(x):
        return torch.linalg.inv_ex(x)[0] * 2  # refused

    x = torch.eye(2) * 4
    assert "outside the model" in refusal(inverse, x).remedy
    _, program = portable(module_of(lambda _, x: x * 2), (x.inverse(),))
    torch.testing.assert_close(program(x.inverse()), inverse(x))
