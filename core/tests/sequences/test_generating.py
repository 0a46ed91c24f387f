"""Verification of a program that generates, on a backend that has a planted fault."""

import math
import sys
import types

import pytest
import torch

import etx
from etx_builtins.generation import offload
from etx_builtins.generation.divergence import MOST_KL, kl_divergence

RUNNER = """
import torch
LOADS = []

def load(program, method):
    LOADS.append(1)
    cache = torch.zeros(8)

    def run(inputs):
        tokens, position = inputs[0][0], int(inputs[1])
        cache[position : position + len(tokens)] = tokens
        logits = (cache[: position + len(tokens)].sum() * torch.arange(5)).sin()[None]
        return [logits.flip(1) if {fault} else logits + 100]
    return run

@hook
def create_runner():
    return etx.Runner("simulator", load)
"""


def calls(*counts):
    starts = [sum(counts[:number]) for number in range(len(counts))]
    pairs = zip(starts, counts, strict=True)
    return [etx.Call("forward", (torch.arange(1, 9)[None, at : at + n], torch.tensor([at]))) for at, n in pairs]


@pytest.fixture
def model(module_of):
    def forward(self, tokens, position):
        torch._check(position.item() + tokens.shape[1] <= 8)
        places = torch.arange(tokens.shape[1]) + position
        self.cache.index_put_((places,), tokens[0].float())
        return ((self.cache * (torch.arange(8) <= places[-1])).sum() * torch.arange(5)).sin()[None]

    return etx.Model(
        module_of(forward, cache=torch.zeros(8)),
        calls(2)[0].inputs,
        evaluation=[calls(3, 1, 1)],
        dynamic_shapes={"tokens": {1: torch.export.Dim("tokens", min=1, max=4)}},
        logits_method="forward",
        probes=lambda _: [calls(4, 3, 1)],
    )


def test_the_figures_of_a_right_program(portable, model):
    section = portable(model)[0].manifest["verification"]
    assert (section["tokens"], section["top1_agreement"], section["coverage"]["sequences"]) == (3, 1, 1)
    assert section["kl_divergence"] < 1e-9


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("position == 4 and len(tokens) == 1", "call 2 of evaluation sequence 0"),
        ("position and len(tokens) > 1", "call 1 of probe sequence 0"),
        ("position == 7", "call 2 of probe sequence 0"),
        ("len(LOADS) > 1", "after a reset"),
    ],
)
def test_a_fault_is_found_in_a_step_a_chunk_the_last_position_and_after_a_reset(acme, model, fault, words):
    acme(RUNNER.format(fault=fault))
    with pytest.raises(etx.VerificationError, match=words) as raised:
        etx.export(model, None, "acme/fp32")
    assert "lowering fault" in raised.value.cause


def test_a_budget_needs_a_model_that_generates(portable):
    with pytest.raises(etx.UsageError, match="does not generate"):
        portable(torch.nn.ReLU(), (torch.ones(1),), max_kl=0.1)


def test_the_divergence():
    even, skewed = torch.zeros(1, 2), torch.tensor([[0.0, math.log(3)]])
    assert kl_divergence(even, skewed + 9) == pytest.approx(0.5 * math.log(4 / 3), rel=1e-4)
    assert kl_divergence(torch.tensor([[0, -math.inf]]), even) == pytest.approx(math.log(2))
    assert kl_divergence(even, even * math.nan) == MOST_KL


def test_large_tensors_move_to_a_file_and_keep_their_values(model, monkeypatch):
    model.module.table = torch.nn.Parameter(values := torch.randn(9, 5)[2:].t())
    monkeypatch.setitem(sys.modules, "zoo", types.SimpleNamespace(model=lambda: model))
    for name in ("_FEWEST_BYTES", "_SECONDS_BETWEEN_RELEASES"):
        monkeypatch.setattr(offload, name, 0.01)
    for given, is_moved in ((model, False), ("zoo:model", True)):
        assert etx.export(given, None, etx.ExportRecipe()).manifest["verification"]["top1_agreement"] == 1
        assert (model.module.table.data_ptr() != values.data_ptr()) == is_moved
        assert torch.equal(model.module.table, values)


def test_a_pass_cannot_edit_the_reference_unseen(acme, model, monkeypatch):
    acme("""
        @hook
        def transform_graph(name, program, context):
            program.state_dict["gain"].data.mul_(2)
            return program
        """)
    model.module.gain = torch.nn.Parameter(torch.ones(1))
    etx.export(model, None, "acme/fp32", verify=False)
    assert model.module.gain == 1
    monkeypatch.setitem(sys.modules, "zoo", types.SimpleNamespace(model=lambda: model))
    with pytest.raises(etx.ExportError, match="edited gain in place"):
        etx.export("zoo:model", None, "acme/fp32")
