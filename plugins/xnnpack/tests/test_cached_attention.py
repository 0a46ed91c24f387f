"""What a step of a language model needs, on ExecuTorch's operators for a key-value cache."""

import itertools

import pytest
import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

import etx
from etx._compat import executorch_compat
from etx_builtins.blocks import blockwise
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


def decoder(module_of, layers=1):
    """Tokens pass a norm, and then attention over caches whose values differ in size from layer to layer."""

    def forward(self, tokens, position):
        start, x = position.item(), self.table(tokens)
        torch._check(start >= 0)
        torch._check(start + tokens.shape[1] <= 80)
        for layer in self.layers:
            x = x + layer(x, start)
        return x[:, -1]

    def attend(self, x, start):
        query, key, value = (part(self.norm(x)).reshape(1, -1, 2, 32) for part in self.parts)
        torch.ops.llama.update_cache(key, self.keys, start)
        torch.ops.llama.update_cache(value, self.values, start)
        return torch.ops.llama.custom_sdpa(query, self.keys, self.values, start, None, 0.0, True).flatten(2)

    def block(size):
        parts = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
        parts[2].weight.data *= size
        caches = {name: torch.zeros(1, 80, 2, 32) for name in ("keys", "values")}
        return module_of(attend, norm=nn.RMSNorm(64), parts=parts, **caches)

    return module_of(forward, table=nn.Embedding(50, 64), layers=nn.ModuleList(block(2**n) for n in range(layers)))


def in_bits(model, bits, **arguments):
    texts = [(torch.randint(50, (1, 40)), torch.tensor([0])) for _ in range(12)]
    arguments = {"calibration": texts, "dynamic_shapes": ({1: Dim("length", min=1, max=40)}, None)} | arguments
    return program_of(model, texts[0], "xnnpack/int8-dynamic", options={"cache_bits": bits}, verify=False, **arguments)


def stepped(program, tokens):
    ends = [0, 1, 31, 32, 33, 64, 79, 80]
    return torch.cat([program(tokens[:, a:b], torch.tensor([a])) for a, b in itertools.pairwise(ends)])


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
def test_a_cache_in_fewer_bits_is_smaller_and_as_accurate(module_of):
    model = decoder(module_of)
    programs = [in_bits(model, bits) for bits in (32, 16, 8)] + [in_bits(model, 8, calibration=None)]
    sizes = [program.manifest["bytes"] for program in programs]
    assert sizes[1] < sizes[0] - 9000
    assert not any("quantize" in name for name in programs[2].manifest["operators"])
    for tokens in (torch.randint(50, (1, 80)), torch.full((1, 80), 7)):
        wide, half, narrow, unseen = (stepped(program, tokens) for program in programs)
        assert 0 < (half - wide).abs().max() < 2e-3 < (narrow - wide).abs().max() < 0.04
        assert (unseen - wide).abs().max() < 0.1  # With no samples, no range is assumed.


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
def test_layers_that_are_converted_once_keep_their_own_scales_and_share_their_mask(module_of, monkeypatch, joined):
    model, tokens = decoder(module_of, 6), torch.randint(50, (1, 80))
    programs = []
    for fewest in (10**6, 5):
        monkeypatch.setattr(blockwise, "_FEWEST_SAVED_NODES", fewest)
        torch.manual_seed(1)
        programs.append(in_bits(model, 8, skip_passes=["common/smooth"]))
    assert joined == [1]
    assert torch.equal(*(stepped(program, tokens) for program in programs))
    counts = {entry["op"]: entry["count"] for entry in programs[1].manifest["delegation"]["fallback"]}
    assert counts["aten.slice_copy.Tensor"] <= 2 * 6 + 3


def turned(x, cos, sin):
    return x * cos + torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], dim=-1) * sin


@pytest.mark.parametrize(
    ("function", "result"),
    [
        (lambda x, cos, sin: turned(x.transpose(1, 2), cos[:, None], sin[:, None]).reshape(3, -1, 8) * 0.3, "changed"),
        (lambda x, cos, sin: turned(x, cos[:, :, None], sin[:, :, None]), "changed"),
        (lambda x, cos, sin: [(y := turned(x.transpose(1, 2) + 1, cos, sin)) * 2.0, y], "changed"),
        (lambda x, cos, sin: turned(x[0, :, 0], cos[0, 0], sin[0, 0]), "changed"),
        (lambda x, cos, sin: turned(x.repeat(2, 1, 1, 1), cos[:, :, None], sin[:, :, None]), "declined"),
        (lambda x, cos, sin: turned(x[..., :7], cos[:, :, None, :7], sin[:, :, None, :7]), "unchanged"),
    ],
    ids=["heads first", "heads last", "read twice", "one angle", "a batch", "odd"],
)
def test_rotary_positions(module_of, function, result):
    def inputs(length, size=1):
        return torch.randn(1, length, 3, 8) * size, torch.randn(1, length, 8), torch.randn(1, length, 8)

    model = module_of(lambda _, x, cos, sin: function(x, cos, sin))
    program = program_of(model, inputs(4), dynamic_shapes=({1: LENGTH},) * 3, verify=False)
    assert program.manifest["pass_results"]["xnnpack/rotary"] == result
    assert "mean" not in left_to_the_cpu(program)
    for length, size in ((1, 1), (5, 1e6), (2, 0)):
        assert_close(program(*(given := inputs(length, size))), model(*given), atol=1e-5 * size, rtol=1e-5)


def test_an_input_is_sliced_in_the_partition_that_reads_it(module_of):
    model = module_of(lambda _, x, keys: (x @ keys[:, :4096].mT).cumsum(2) @ keys[:, 4096:])
    inputs = torch.randn(1, 1, 64), torch.randn(1, 8192, 64)
    result = etx.export(model, inputs, "xnnpack/fp32")
    (plan,) = executorch_compat.read_program(result.buffer).program.execution_plan
    assert sum(plan.non_const_buffer_sizes) < inputs[1].nbytes * 1.2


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
