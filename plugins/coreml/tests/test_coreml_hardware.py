"""On a Mac, `nox -s coreml_hardware` runs programs on Core ML itself, and compares that with the evaluator."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import etx
from etx_plugin_coreml import host

pytestmark = [pytest.mark.hardware, pytest.mark.filterwarnings("ignore::etx.EtxWarning")]


@pytest.fixture(autouse=True)
def _on_a_mac():
    assert host.has_core_ml(18), "These tests need macOS 15 or later."


def check(saved, calls, sqnr):
    assert saved.manifest["verification"]["status"] == "passed"
    assert saved.manifest["verification"]["runner"] != "coreml/mil"
    real, evaluated = etx.Program(saved.buffer, saved.manifest), saved.load()
    for call in calls:
        assert sqnr(evaluated(*call), real(*call)) > 35


@pytest.mark.parametrize("units", ["all", "cpu_and_ne", "cpu_and_gpu", "cpu_only"])
@pytest.mark.parametrize("recipe", ["fp32", "fp16", "int8", "int4"])
def test_a_convolutional_network(export, sqnr, recipe, units):
    features = [layer for _ in range(6) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.GroupNorm(4, 64), nn.SiLU())]
    model = nn.Sequential(*features, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, 128)).eval()
    samples = [(torch.randn(1, 64, 32, 32),) for _ in range(4)]
    check(export(model, samples, recipe, options={"compute_units": units}), samples, sqnr)


@pytest.mark.parametrize("shapes", ["range", "enumerated"])
def test_attention_with_padding_at_several_lengths(export, module_of, sqnr, shapes):
    def forward(self, tokens, mask):
        heads = self.project(self.norm(self.table(tokens))).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, mask[:, None, None])

    model = module_of(forward, table=nn.Embedding(40000, 128), norm=nn.RMSNorm(128), project=nn.Linear(128, 384))
    lengths = [(32, 32), (16, 5), (64, 0), (48, 47)]
    samples = [(torch.randint(40000, (2, n)), torch.arange(n) < torch.tensor([[n], [real]])) for n, real in lengths]
    sizes, options = {1: 16 * Dim("blocks", min=1, max=4)}, {"shapes": shapes, "target": 18}
    check(export(model, samples, dynamic_shapes=(sizes, sizes), options=options), samples, sqnr)


@pytest.mark.parametrize("target", [17, 18])
def test_a_cache(export, module_of, sqnr, target):
    def forward(self, x, positions):
        self.values[:, positions] = self.norm(x)
        return self.values.sum(1)

    model = module_of(forward, norm=nn.LayerNorm(32), values=torch.zeros(1, 8, 32))
    calls = [(torch.randn(1, 2, 32), torch.tensor([n, n + 1])) for n in (0, 2, 4)]
    check(export(model, calls, options={"target": target}), calls, sqnr)
