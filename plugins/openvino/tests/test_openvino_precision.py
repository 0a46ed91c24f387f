"""On a processor that has bfloat16, with AVX-512 or AMX, OpenVINO computes in that unless it is kept from it."""

import os
import subprocess
import sys

EXPORT = """
import torch, etx
from torch import nn

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries, self.keys, self.norm = nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64)

    def forward(self, x):
        mixed = (self.queries(x) @ self.keys(x).transpose(-1, -2) / 8).softmax(-1) @ x
        return self.norm(mixed + nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)).softmax(-1)

torch.manual_seed(0)
print(etx.export(Attention(), (torch.randn(2, 4, 64, 64),), "openvino/fp32").manifest["verification"]["sqnr_db"])
"""


def test_float32_is_float32_with_all_that_this_processor_has():
    """The other tests hold OpenVINO to AVX2."""
    variables = {key: value for key, value in os.environ.items() if key != "ONEDNN_MAX_CPU_ISA"}
    assert float(subprocess.check_output([sys.executable, "-c", EXPORT], env=variables, text=True)) > 100
