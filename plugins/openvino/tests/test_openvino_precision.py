"""Left alone, OpenVINO computes in bfloat16 on a processor that has it, rounds integers and loses NaN."""

import os
import subprocess
import sys

import pytest
import torch

import etx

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


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8, torch.uint8])
def test_integers_are_exact(module_of, tmp_path, dtype):
    def compute(_, x, y):
        sums = [x.sum(-1, dtype=dtype), x.amax(-1), x + x, x * y, -x, x.relu(), x.t().flip(0)]
        return [*sums, x.div(y, rounding_mode="floor"), x.div(y, rounding_mode="trunc"), x.float().tanh()]

    torch.manual_seed(0)
    x, y = torch.randint(-(2**26), 2**26, (4, 16)).to(dtype), torch.randint(1, 13, (4, 16)).to(dtype)
    result = etx.export(module_of(compute), (x, y), "openvino/fp32", verify=False)
    assert result.manifest["backends"] == ["OpenvinoBackend"]
    torch.testing.assert_close(list(etx.load(result.save(tmp_path / "a.pte"))(x, y)), compute(None, x, y))


def test_a_nan_reaches_the_place_where_the_model_looks_for_it(module_of, tmp_path):
    model = module_of(lambda self, x: self.layer(x.log()).relu().nan_to_num(-5.0), layer=torch.nn.Linear(4, 4))
    program = etx.load(etx.export(model, (torch.rand(2, 4) + 1,), "openvino/fp32").save(tmp_path / "a.pte"))
    x = torch.tensor([[1.0, 2, 3, 4], [1, -2, 3, 4]])
    torch.testing.assert_close(program(x), model(x))
