from pathlib import Path

import pytest

MODELS = """
import os, time, torch
from torch import nn

class Sine(nn.Module):
    def forward(self, x):
        return x.sin()

def around(*middle):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), *middle, nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)]
    return nn.Sequential(*layers).eval(), (torch.randn(2, 8),)

def sigmoid():
    return around(nn.Sigmoid())

def sine():
    return around(Sine())

def odd_names():
    model, example = around()
    model.add_module("<img src=x onerror=alert(1)>", nn.Softmax(-1))
    return model, example

def labelled():
    import etx
    return etx.Model(torch.nn.ReLU(), (torch.ones(1),), files={"labels.txt": b"cat"})

def crashes():
    os.abort()
"""


@pytest.fixture
def toy(install, tmp_path):
    """Installs the recipes toy/cpu, toy/npu and toy/absent, and writes models.py."""
    (tmp_path / "models.py").write_text(MODELS)
    return install("toy", Path(__file__).with_name("toy_backend.py").read_text().split("\n", 1)[1])
