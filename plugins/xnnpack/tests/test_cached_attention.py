"""What a step of a language model needs, on ExecuTorch's operators for a key-value cache."""

import pytest
import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

import etx
from etx_plugin_xnnpack.workarounds import dynamic_slices

SLOTS, LENGTH = 12, Dim("length", min=1, max=5)


def program_of(model, inputs, recipe="xnnpack/fp32", **arguments):
    result = etx.export(model, inputs, recipe, **arguments)
    return etx.Program(result.buffer, result.manifest)


def left_to_the_cpu(program):
    return {entry["op"].split(".")[1] for entry in program.manifest["delegation"]["fallback"]}


@pytest.mark.parametrize("skipped", [[], ["xnnpack/cached-attention"]])
def test_chunks_and_steps_equal_attention_over_the_whole_text(module_of, skipped):
    def forward(self, query, pair, position):
        start = position.item()
        torch._check(start >= 0)
        torch._check(start + query.shape[1] <= SLOTS)
        torch.ops.llama.update_cache(pair, self.keys, start)
        torch.ops.llama.update_cache(pair.cos(), self.values, start)
        return torch.ops.llama.custom_sdpa(query, self.keys, self.values, start, None, 0.0, True, 0.6)

    model = module_of(forward, keys=torch.zeros(1, SLOTS, 2, 8), values=torch.zeros(1, SLOTS, 2, 8))
    query, pair = torch.randn(1, SLOTS, 4, 8), torch.randn(1, SLOTS, 2, 8)
    inputs, shapes = (query[:, :3], pair[:, :3], torch.tensor([0])), ({1: LENGTH}, {1: LENGTH}, None)
    program = program_of(model, inputs, dynamic_shapes=shapes, skip_passes=skipped, verify=False)
    assert ("llama::custom_sdpa.out" in program.manifest["operators"]) == bool(skipped)
    for size in (1e3, 1):  # The second text finds the first one's keys past its end.
        parts = [slice(*ends) for ends in ((0, 1), (1, 6), (6, 7), (7, 11), (11, 12))]
        found = [program(query[:, part], pair[:, part] * size, torch.tensor([part.start])) for part in parts]
        operands = (item.transpose(1, 2) for item in (query, pair * size, (pair * size).cos()))
        expected = sdpa(*operands, is_causal=True, scale=0.6, enable_gqa=True).transpose(1, 2)
        assert_close(torch.cat(found, 1), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("is_mended", [True, False])
def test_splits_and_slices_of_a_dynamic_tensor_are_delegated(module_of, monkeypatch, is_mended):
    def forward(_, x):
        first, second = x.split([2, 6], -1)
        return torch.cat([-second[..., -3:], first], -1)

    if not is_mended:
        monkeypatch.delattr(dynamic_slices.Config, "check_constraints")
    model, x = module_of(forward), torch.randn(2, 5, 8)
    program = program_of(model, (torch.randn(2, 3, 8),), dynamic_shapes=({1: LENGTH},))
    assert left_to_the_cpu(program) == (set() if is_mended else {"slice_copy"})
    assert torch.equal(program(x), model(x))


@pytest.mark.parametrize("size", [0, 1e-4, 1, 1e4])
def test_an_rms_norm_that_is_written_out(module_of, size):
    model = module_of(lambda _, x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())
    program, x = program_of(model, (torch.randn(1, 3, 48),), verify=False), torch.randn(1, 3, 48) * size
    assert_close(program(x), model(x))
    assert not left_to_the_cpu(program)


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
@pytest.mark.parametrize(("bits", "most"), [(4, 0.6), (8, 1.1)])
def test_a_tied_table_is_stored_once_in_int4(bits, most):
    model = nn.Sequential(nn.Embedding(2000, 128), nn.Linear(128, 2000, bias=False))
    model[1].weight = model[0].weight
    program = program_of(model, (torch.randint(2000, (1, 4)),), "xnnpack/int4-grouped", options={"tied_bits": bits})
    assert bits / 8 < program.manifest["bytes"] / (2000 * 128) < most + 0.05
    tokens = torch.tensor([[0, 1, 1998, 1999]])
    assert (program(tokens) - model(tokens)).norm() < model(tokens).norm() * {4: 0.2, 8: 0.03}[bits]
