import pytest
import torch
from torch import nn, randn

import etx


@pytest.mark.parametrize("kind", [torch.int64, torch.float32])
def test_a_mask_that_is_all_ones_in_every_sample(module_of, kind):
    def attend(self, x, mask):
        scores = self.query(x) @ x.transpose(1, 2) + (1 - mask[:, None].float()) * -1e4
        return scores.softmax(-1) @ x

    model = module_of(attend, query=nn.Linear(8, 8))
    samples = [(randn(1, 6, 8), torch.ones(1, 6, dtype=kind)) for _ in range(32)]
    result = etx.export(model, samples[0], "arm/tosa-int8", calibration=samples)
    padded = (randn(1, 6, 8), torch.tensor([[1, 1, 0, 0, 0, 0]], dtype=kind))
    wanted, got = model(*padded).detach(), etx.Program(result.buffer, result.manifest)(*padded)
    assert (got - wanted).norm() < 0.05 * wanted.norm()
    assert any("mask is 1 in every sample" in note for note in result.manifest["notes"])
    assert result.manifest["quantization"]["weight_share"] == 1


def test_a_model_whose_only_layer_reads_a_state_of_zeros(module_of):
    model = module_of(lambda self, x, h: self.cell(torch.cat([x, h], 1)), cell=nn.Linear(16, 8))
    samples = [(randn(1, 8), torch.zeros(1, 8)) for _ in range(8)]
    with pytest.raises(etx.ExportError, match="Nothing reached the backend.*h is 0 in every sample"):
        etx.export(model, samples[0], "arm/tosa-int8", calibration=samples)
