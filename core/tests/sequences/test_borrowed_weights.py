"""A generating model that a factory returns shares its weights with the export."""

import sys
import types

import torch

import etx


class Bigrams(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 5)

    def forward(self, tokens):
        return self.table(tokens)[:, -1]


def test_the_owner_may_change_the_weights_between_two_exports(monkeypatch, tmp_path):
    tokens = torch.tensor([[1]])
    calls = [etx.Call("forward", (tokens + step,)) for step in range(3)]
    model = etx.Model(Bigrams().eval(), (tokens,), logits_method="forward", evaluation=[calls])
    monkeypatch.setitem(sys.modules, "zoo", types.SimpleNamespace(model=lambda: model))
    etx.export("zoo:model", None, etx.ExportRecipe()).save(first := tmp_path / "first.pte")
    model.module.table.weight.data.mul_(2)
    etx.export("zoo:model", None, etx.ExportRecipe()).save(second := tmp_path / "second.pte")
    assert torch.equal(etx.load(second)(tokens), 2 * etx.load(first)(tokens))
