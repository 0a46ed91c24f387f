"""Two models with one captured graph: each gets the verdict that it gets without the cache."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest

MODEL = """
import etx, torch
import settings

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        return settings.HELPERS["adjust"](x * 2 + self.calls, x, self.calls)

def model():
    return Net().eval(), (torch.linspace(-1, 1, 8).reshape(2, 4),)
"""
SETTINGS = """
import torch

HELPERS = {}

def use(rule):
    def adjust(y, x, calls):
        return y if torch.compiler.is_exporting() else eval(rule)

    HELPERS["adjust"] = adjust
"""


@pytest.fixture
def export(acme, cli, monkeypatch):
    """The rule is set from outside, so that no file differs between the models."""
    acme()
    Path("net.py").write_text(MODEL)
    Path("settings.py").write_text(SETTINGS)
    samples = np.random.default_rng(0).random((6, 2, 4))
    samples[4, 0, 0] = 7.5
    np.savez("in.npz", x=samples)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "settings", raising=False)
    settings = importlib.import_module("settings")

    def run(rule, *flags):
        settings.use(rule)
        outcome = cli("export", "net.py:model", "-r", "acme/fp32", "--eval", "in.npz", "-o", "a.pte", "--json", *flags)
        return json.loads(outcome.out)

    return run


def test_the_second_model_gets_its_own_verdict(export):
    assert [export("y")["cached"] for _ in range(2)] == [False, True]
    for rule in ("y - (x == 7.5).float()", "y.clamp(max=50)", "y + (calls > 7)"):
        found = export(rule)
        assert found == export(rule, "--no-cache"), rule
        assert found["error"]["code"] == "wrong-capture"
    slightly_off = export("y * 1.0001")
    assert slightly_off == export("y * 1.0001", "--no-cache")
    assert slightly_off["verification"]["sqnr_db"] == pytest.approx(80, abs=1)
    assert export("y + 0")["cached"]
