"""``common/float16-range`` keeps a model's results, and leaves less that float16 cannot hold."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import etx
from etx.graph import is_float, op_name, survey_float16
from etx.testing import check_pass
from etx_plugin_common import float16_range

LOWEST = torch.finfo(torch.float32).min


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def unfit(model, samples, passes):
    """Check the results on the samples, and return the operators that a backend would have to keep in float32."""
    found = []

    def look(program, context):
        nodes = [node for node in program.graph.nodes if node.op == "call_function" and is_float(node)]
        survey = survey_float16(program, context, nodes)
        found.extend(op_name(node) for node in nodes if survey.reason(node))

    def run(program, context):
        context.samples = lambda: iter(samples)
        result = float16_range.run(program, context) if passes else etx.graph.make_pass()(program, context)
        look(result.program, context)
        return result

    check_pass(run, model.eval(), samples[0], samples=samples, atol=1e-5, rtol=1e-4)
    return found


def is_mended(model, samples):
    return bool(unfit(model, samples, passes=False)) and unfit(model, samples, passes=True) == []


def padded():
    """The last sample masks everything, which gives equal weights in float32."""
    return [(torch.randn(1, 2, 6, 8), (torch.arange(6) < length)[None].long()) for length in (6, 3, 1, 0)]


def additive(mask):
    return (1.0 - mask[:, None, None].float()) * LOWEST


@pytest.mark.parametrize(
    "attend",
    [
        lambda x, mask: (x @ x.mT + additive(mask)).softmax(-1) @ x,
        lambda x, mask: (x @ x.mT).masked_fill(mask[:, None, None] == 0, -1e9).softmax(-1) @ x,
        lambda x, mask: (x @ x.mT + torch.where(mask.bool(), 0.0, LOWEST)).softmax(-1) @ x,
        lambda x, mask: (x @ x.mT + torch.full((6, 6), LOWEST).triu(1)).softmax(-1) @ x,
        lambda x, mask: functional.scaled_dot_product_attention(x, x, x, additive(mask)),
    ],
)
def test_a_mask_gets_a_number_that_float16_has(attend):
    assert is_mended(Function(lambda self, x, mask: attend(functional.layer_norm(x, [8]), mask)), padded())


def test_a_huge_number_that_is_returned_stays():
    model = Function(lambda self, x, mask: x.masked_fill(mask[:, None, :, None] == 0, -1e9).amax(2))
    result = check_pass("common/float16-range", model, padded()[0], samples=padded())
    assert (result.changed, len(result.declined)) == (False, 1)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: (x.square().mean(1, keepdim=True) + 1e-6).pow(-0.5) * x,
        lambda x: (x - (mean := x.mean(1, True))) / ((x - mean).pow(2).mean(1, True) + 1e-6).sqrt(),
        lambda x: functional.normalize(x, dim=-1) + x.norm(dim=1)[:, None],
    ],
)
def test_squares_no_longer_overflow(norm):
    samples = [(torch.randn(2, 5, 8) * 60,) for _ in range(3)]
    assert is_mended(Function(lambda self, x: norm(x)), samples)


def test_a_divisor_that_is_tiny_keeps_its_floor():
    samples = [(torch.randn(2, 8) * 1e-7,) for _ in range(3)]
    assert "aten.div.Tensor" in unfit(Function(lambda self, x: functional.normalize(x)), samples, passes=True)


def scaled(layer, factor):
    layer.weight.data *= factor
    layer.bias.data *= factor
    return layer


def test_a_residual_stream_is_rescaled():
    def forward(self, x):
        stream = self.norm(x) + self.position
        for layer in self.layers:
            stream = stream + layer(self.norm(stream))
        return self.norm(stream[:, 0])

    layers = nn.ModuleList(scaled(nn.Linear(8, 8), 3e4) for _ in range(2))
    model = Function(forward, norm=nn.LayerNorm(8), layers=layers, position=nn.Parameter(torch.randn(5, 8)))
    assert is_mended(model, [(torch.randn(2, 5, 8),) for _ in range(3)])


@pytest.mark.parametrize("factor", [1e5, 1e-6])
def test_the_values_between_two_layers_are_rescaled(factor):
    last = nn.Linear(8, 8)
    last.weight.data /= factor
    model = nn.Sequential(nn.LayerNorm(8), scaled(nn.Linear(8, 8), factor), nn.ReLU(), last)
    assert is_mended(model, [(torch.randn(4, 8),) for _ in range(3)])


def test_a_gated_product_is_rescaled():
    gates = [scaled(nn.Linear(8, 8), 100) for _ in range(2)]
    model = Function(
        lambda self, x: self.norm(self.out(functional.gelu(self.gate(self.norm(x))) * self.up(self.norm(x)))),
        **{"norm": nn.LayerNorm(8), "gate": gates[0], "up": gates[1], "out": nn.Linear(8, 8)},
    )
    assert is_mended(model, [(torch.randn(4, 8),) for _ in range(3)])


def test_a_result_that_is_too_large_stays_unfit():
    model = nn.Sequential(nn.LayerNorm(8), scaled(nn.Linear(8, 8), 1e6))
    assert unfit(model, [(torch.randn(4, 8),) for _ in range(3)], passes=True) == ["aten.linear.default"]


def test_a_sample_may_break_what_tracing_assumed():
    def forward(self, x, position):
        torch._check(position.item() <= 2)
        return x * 1e3

    program = torch.export.export(Function(forward), (torch.ones(2), torch.tensor(1)))
    context = etx.Context()
    context.samples = lambda: iter([(torch.tensor([1.0, 90.0]), torch.tensor(3))])
    (product,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
    assert survey_float16(program, context, [product]).overflows == {product}


@pytest.mark.parametrize(("arguments", "is_changed"), [({}, True), ({"dim": -1}, True), ({"eps": 0.1}, False)])
def test_a_unit_vector_becomes_an_rms_norm(arguments, is_changed):
    model, x = Function(lambda self, x: functional.normalize(x, **arguments)), torch.randn(2, 5, 8)
    assert check_pass("common/rms-norm", model, (x,), samples=[(x * 0,), (x * 1e-6,)]).changed == is_changed
