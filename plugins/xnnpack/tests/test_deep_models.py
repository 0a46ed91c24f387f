"""The shortcuts for layers that are alike change no result."""

import contextlib

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Registers the operators.
from torch import nn
from torch.export import Dim

import etx
from etx._compat import torch_compat
from etx.graph import op_name, programs
from etx.steps.quantize.slices import InSlices
from etx_builtins.blocks import blockwise


class Block(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.layer, self.activation, self.shift = nn.Linear(32, 32), nn.Tanh(), shift

    def forward(self, x, gate):
        return x + self.activation(self.layer(x).cumsum(1) * gate + self.shift)


def deep(module_of):
    """One block differs from the others only in a number. The output layer is tied, and has an operator's name."""

    def forward(self, tokens):
        x = self.table(tokens)
        gate = x.sigmoid()
        for block in self.blocks:
            x = block(x, gate)
        return self.dequantize_per_channel(x)

    table, head = nn.Embedding(40, 32), nn.Linear(32, 40)
    head.weight = table.weight
    blocks = nn.ModuleList(Block(shift) for shift in (0.5, 0.5, 0.5, 0.25, 0.5, 0.5))
    return module_of(forward, table=table, blocks=blocks, dequantize_per_channel=head)


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
@pytest.mark.parametrize(
    "recipe",
    [
        "xnnpack/fp32",
        *(pytest.param(f"xnnpack/{name}", marks=pytest.mark.slow) for name in ("int8-dynamic", "int4-grouped")),
    ],
)
def test_converting_in_blocks_gives_the_same_program(module_of, monkeypatch, joined, recipe):
    model, inputs = deep(module_of), (torch.randint(40, (1, 3)),)

    def export():
        shapes, kept = ({1: Dim("length", max=9)},), ["blocks.1.activation"]
        result = etx.export(model, inputs, recipe, dynamic_shapes=shapes, keep_on_cpu=kept, verify=False)
        return etx.Program(result.buffer, result.manifest)

    with monkeypatch.context() as patch:
        for name in ("executorch_patches.without_tracing_partitions", "torch_patches.remembering_affine_shapes"):
            patch.setattr(f"etx_builtins.workarounds._compat.{name}", contextlib.nullcontext)
        plain = export()
    assert not joined
    monkeypatch.setattr(blockwise, "_FEWEST_SAVED_NODES", 5)
    cut, x = export(), torch.randint(40, (1, 7))
    assert joined
    assert torch.equal(cut(x), plain(x))
    assert cut.manifest["delegation"] == plain.manifest["delegation"]


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
def test_any_block_may_read_an_integer_from_a_tensor(module_of, monkeypatch, joined):
    def forward(self, x, places):
        x = x.narrow(1, checked(places[0]), 4).sin()
        gate = x.sigmoid()
        for block in self.blocks:
            x = block(x, gate)
        return x.narrow(1, checked(places[1]), 2).cos()

    def checked(place):
        torch._check((start := place.item()) >= 0)
        torch._check(start <= 2)
        return start

    monkeypatch.setattr(blockwise, "_FEWEST_SAVED_NODES", 5)
    model, x = module_of(forward, blocks=nn.ModuleList(Block(0.5) for _ in range(5))), torch.randn(1, 6, 32)
    result = etx.export(model, (x, torch.tensor([1, 2])), "xnnpack/fp32", verify=False)
    assert joined
    places = torch.tensor([2, 0])
    torch.testing.assert_close(etx.Program(result.buffer, result.manifest)(x, places), model(x, places))


def test_a_simulation_with_state_holds_one_float_weight_at_a_time(module_of):
    def forward(self, x):
        convert = torch.ops.quantized_decomposed.dequantize_per_channel
        a = convert(self.a, self.a_scale, None, 0, -127, 127, torch.int8)
        b = convert(self.b, self.b_scale, None, 0, -127, 127, torch.int8)
        return (x @ a @ b,)

    model, x = module_of(forward), torch.randn(2, 4)
    for name in "ab":
        model.register_buffer(name, torch.randint(-127, 127, (4, 4), dtype=torch.int8))
        model.register_buffer(f"{name}_scale", torch.rand(4))
    run = programs.eager(torch.export.export(model, (x,)), state=())
    order = [op_name(node).split(".")[1] for node in run.module.graph.nodes if node.op == "call_function"]
    assert order == ["dequantize_per_channel", "matmul"] * 2
    assert torch.equal(run([x])[0], model(x)[0])


@pytest.mark.parametrize(("shape", "axis"), [((701, 300), 0), ((3, 200_000), 0), ((65, 64, 5, 5), 0), ((400, 400), 1)])
def test_converting_in_slices_gives_the_same_values(shape, axis):
    operators = torch.ops.quantized_decomposed
    scales, zeros = torch.rand(shape[axis], dtype=torch.float64) / 20, torch.randint(-9, 9, (shape[axis],))
    weight, limits = nn.Parameter(torch.randn(shape)), (axis, -127, 127, torch.int8)

    def results():
        integers = operators.quantize_per_channel.default(weight, scales, zeros, *limits)
        back = operators.dequantize_per_channel.default
        return (
            integers,
            back(integers, scales, zeros, *limits),
            back(integers, scales, None, *limits, out_dtype=torch.half),
        )

    with InSlices():
        sliced = results()
    torch.testing.assert_close(sliced, results(), rtol=0, atol=0, check_stride=True)


def test_an_export_never_converts_a_large_weight_whole(monkeypatch):
    # Both operators begin with this function.
    decomposed, sizes = torch.ao.quantization.fx._decomposed, []
    permute = decomposed._permute_to_axis_zero

    def watched(tensor, axis):
        sizes.extend([tensor.numel()] * (not torch_compat.is_plain_fake(tensor)))
        return permute(tensor, axis)

    monkeypatch.setattr(decomposed, "_permute_to_axis_zero", watched)
    layer = nn.Linear(300, 700).eval()
    etx.export(layer, (torch.randn(2, 300),), "xnnpack/int8-dynamic", verify=False)
    assert 0 < max(sizes) < layer.weight.numel() / 2
