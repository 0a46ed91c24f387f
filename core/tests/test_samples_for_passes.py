"""``context.samples()``."""

import sys

import pytest
import torch
from torch import nn

import etx

READER = """
seen = []

@hook
def transform_graph(name, program, context):
    seen.append([[float(x[0]) for (x,) in context.samples()] for _ in range(2)])
    return program
"""


@pytest.fixture
def seen(acme):
    """What a pass reads, which must be the same the second time."""
    acme(READER)

    def run(**fields):
        etx.export(etx.Model(nn.Linear(2, 2).eval(), (torch.ones(2),), **fields), recipe="acme/fp32")
        first, second = sys.modules["etx_plugin_acme"].seen.pop()
        assert first == second
        return first

    return run


def numbered(*numbers):
    return ((torch.full((2,), float(number)),) for number in numbers)


def test_an_iterator_can_be_read_again(seen):
    assert seen(calibration=numbered(1, 2, 3)) == [1, 2, 3]


def test_the_example_and_the_evaluation_samples_are_none(seen):
    assert seen(evaluation=list(numbered(1, 2))) == []


def test_those_held_out_are_left_out_and_the_models_own_follow(seen):
    own = {"builtin_samples": lambda inputs: numbered(20), "builtin_calibration": lambda inputs: numbered(30, 31)}
    assert seen(calibration=list(numbered(*range(1, 7))), **own) == [1, 2, 3, 4, 6, 30, 31]
    assert seen(**own) == [30, 31]
