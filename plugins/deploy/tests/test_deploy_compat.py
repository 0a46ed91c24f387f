"""This test fails when a private name in ``_compat`` moves or changes its meaning."""

import torch
from executorch.exir import to_edge

from etx_plugin_deploy import _compat


def test_a_programs_plans_are_read():
    program = to_edge(torch.export.export(torch.nn.ReLU(), (torch.ones(1),))).to_executorch().buffer
    (plan,) = _compat.execution_plans(program)
    assert (plan.name, plan.operators[0].name) == ("forward", "aten::relu")
