"""The shared passes, with no backend installed."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import etx
from etx.graph import op_name
from etx.testing import check_pass
from etx_plugin_common import attention

ROWS = (torch.linspace(-4, 4, 40).reshape(5, 8).cos() * 3,)
UNLIKE = [(ROWS[0] * factor,) for factor in (0, 1e-4, -30)]


def run(name, model, example=ROWS, samples=UNLIKE, **arguments):
    """The result, and the short names of the operators that are left."""
    result = check_pass(f"common/{name}", model.eval(), example, samples=samples, atol=1e-4, **arguments)
    return result, [op_name(node).split(".")[1] for node in result.program.graph.nodes if "." in op_name(node)]


def norm(kind, channels, **arguments):
    layer = kind(channels, **arguments)
    for tensor in layer.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return layer


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.Linear(8, 4, bias=False), nn.Dropout(), norm(nn.BatchNorm1d, 4, affine=False)], (5, 8)),
        (lambda: [nn.Conv1d(2, 4, 3, padding="same"), norm(nn.BatchNorm1d, 4), norm(nn.BatchNorm1d, 4)], (2, 2, 6)),
        (lambda: [nn.Conv2d(2, 4, 3, groups=2), norm(nn.BatchNorm2d, 4), nn.ReLU(inplace=True)], (2, 2, 5, 5)),
    ],
)
def test_batch_norm_is_folded(layers, shape):
    x = torch.randn(shape)
    result, left = run("batch-norm", nn.Sequential(*layers()), (x,), [(x * 0,), (x * 50,)])
    assert (result.status, result.declined) == ("changed", [])
    assert "batch_norm" not in left


@pytest.mark.parametrize(
    ("forward", "arguments", "reason"),
    [
        (lambda m, x: m.norm(y := m.layer(x)) + y, {}, "also read elsewhere"),
        (lambda m, x: m.norm(m.layer(m.layer(x))), {}, "weights of its own"),
        (lambda m, x: m.norm(m.layer(x).relu()), {}, "does not follow"),
        (lambda m, x: m.norm(m.layer(x[:, None].expand(5, 8, 8))), {}, "its channels are not"),
        (lambda m, x: m.norm(m.layer(x)), {"track_running_stats": False}, "each batch"),
    ],
)
def test_batch_norm_says_why_not(module_of, forward, arguments, reason):
    model = module_of(forward, layer=nn.Linear(8, 8), norm=norm(nn.BatchNorm1d, 8, **arguments))
    result, _ = run("batch-norm", model)
    (note,) = result.declined
    assert result.status == "declined"
    assert note.startswith("norm: ")
    assert reason in note


@pytest.mark.parametrize(
    ("formula", "left"),
    [
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), ["gelu"]),
        (lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), ["gelu"]),
        (lambda x: x * (1 + torch.erf(x)), ["erf", "add", "mul"]),
    ],
)
def test_gelu_is_known_by_its_values(module_of, formula, left):
    assert run("gelu", module_of(lambda _, x: formula(x)))[1] == left


def test_linears(module_of):
    def forward(self, x):
        return torch.addmm(self.bias, x @ self.matrix, self.matrix.T), torch.addmm(self.bias, x, self.matrix, beta=2)

    model = module_of(forward, matrix=nn.Parameter(torch.randn(8, 8)), bias=torch.randn(8))
    result, left = run("linears", model, dynamic_shapes=({0: Dim("rows", max=9)},))
    assert (left, result.declined) == (["linear", "linear", "addmm"], ["(model): it has an alpha or a beta"])


def test_simplify(module_of):
    model = module_of(lambda _, x: (x.float().clone() * 1).sin() + x.sin() * torch.arange(8).exp())
    assert run("simplify", model)[1] == ["sin", "mul", "add"]


def test_simplify_keeps_the_imaginary_part_of_a_constant(module_of):
    model = module_of(lambda m, x: (x * 1j * m.turn + m.turn.conj()).abs(), turn=torch.full((8,), 1 + 1j))
    result, left = run("simplify", model)
    assert left == ["mul", "mul", "add", "abs"]
    assert not any(tensor.is_conj() for tensor in result.program.state_dict.values())


def test_fold_scales(module_of):
    model = module_of(lambda m, x: (m.layer(x) * m.scale - 2) / 4, layer=nn.Linear(8, 4), scale=torch.randn(4))
    assert run("fold-scales", model)[1] == ["linear"]


def test_first_token(module_of):
    model = module_of(lambda m, x: (x + m.layer(x).relu())[-1], layer=nn.Linear(8, 8))
    result, _ = run("first-token", model, dynamic_shapes=({0: Dim("rows", max=9)},))
    (linear,) = result.program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    assert linear.meta["val"].shape == (1, 8)


def test_an_export_records_each_result_and_reason(module_of, cli):
    norms = nn.ModuleList(norm(nn.BatchNorm1d, 8) for _ in range(2))
    model = module_of(lambda m, x: m.norms[1](m.norms[0](m.layer(x)).relu()), layer=nn.Linear(8, 8), norms=norms)
    methods = {"idle": nn.ReLU(), "forward": model, "half": module_of(lambda m, x: x @ m.row, row=torch.ones(8))}
    passes = ["common/batch-norm", "common/gelu", "common/linears"]
    result = etx.export(methods, dict.fromkeys(methods, ROWS), etx.ExportRecipe(), passes=passes)
    assert result.manifest["pass_results"] == dict(zip(passes, ["changed", "unchanged", "declined"], strict=True))
    assert result.manifest["pass_notes"] == {
        "common/batch-norm": ["norms.1: it does not follow a linear, conv1d or conv2d with float32 weights of its own"],
        "common/linears": ["(model): it is not a product of rows with one matrix"],
    }
    shown = cli("inspect", result.save("a.pte")).out
    assert "common/gelu (unchanged)" in shown
    assert "norms.1: it does not follow" in shown


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize(
    ("read", "is_folded"),
    [
        (lambda m, y: m.first(y) * m.second(y), True),
        (lambda m, y: m.first(y[2]) + m.second(y[None].transpose(0, 1).reshape(-1, 8)[1:]), True),
        (lambda m, y: m.first(y) + y, False),
        (lambda m, y: m.first(m.first(y)), False),
        (lambda m, y: m.first(y.T.reshape(5, 8)), False),
        (lambda m, y: m.first(y[:4, :4].reshape(2, 8)), False),
        (lambda m, y: m.first(nn.functional.pad(y, (0, 0, 1, 0))), False),
        (lambda m, y: m.first(y.mul_(2)), False),
    ],
)
def test_a_norm_is_folded_only_into_linears_of_its_rows(module_of, kind, read, is_folded):
    layers = {"norm": norm(kind, 8), "first": nn.Linear(8, 8), "second": nn.Linear(8, 8, bias=False)}
    result, _ = run("fold-norms", module_of(lambda m, x: read(m, m.norm(x)), **layers))
    (node,) = (node for node in result.program.graph.nodes if op_name(node).endswith("_norm.default"))
    assert (len(node.all_input_nodes) == 1) == is_folded


def _masks():
    """Return masks of 5 rows. The first has nothing that the others have."""
    hidden = torch.arange(5) > torch.tensor([-1, 0, 2, 4, -1])[:, None]
    masks = [torch.randn(5, 5), *(torch.randn(5, 5).masked_fill(hidden, x) for x in (-math.inf, -1e9, -3e38))]
    return [*masks, torch.where(hidden, -math.inf, -1e9), torch.where(hidden, -3e38, -1e9)]


@pytest.mark.parametrize("passes", [(), ("common/float16-range",)], ids=["float32", "float16"])
@pytest.mark.parametrize("kind", ["float", "boolean", "causal", "constant"])
def test_attention_gives_no_layer_an_infinity(module_of, kind, passes):
    def forward(self, x, mask):
        given = {"float": mask, "boolean": mask > -100, "causal": None, "constant": self.stored}[kind]
        key = x[None, :2].flip(-1)
        return nn.functional.scaled_dot_product_attention(x[None], key, key, given, 0, given is None, enable_gqa=True)

    x, masks = torch.randn(4, 5, 8), _masks()
    model = module_of(forward, stored=masks[1])
    program = torch.export.export(model, (x, masks[0]))
    program = attention.run(program, etx.Context(passes=passes)).program
    (softmax,) = (node for node in program.graph.nodes if "softmax" in op_name(node))
    softmax.graph.output_node().args = ((*softmax.graph.output_node().args[0], softmax.args[0]),)
    stored = {**program.state_dict, **program.constants}
    for mask in masks:
        inputs = iter((x, mask))
        given = [stored[item.target] if item.target else next(inputs) for item in program.graph_signature.input_specs]
        result, scores = torch.fx.Interpreter(program.graph_module).run(*given, enable_io_processing=False)
        torch.testing.assert_close(result, model(x, mask), atol=1e-4, rtol=0)
        assert scores.min() > (-20000 if passes else -math.inf)


def test_causal_attention_keeps_its_length_dynamic(module_of):
    model = module_of(lambda _, x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
    samples = [(torch.randn(2, length, 8),) for length in (5, 2, 9)]
    _, left = run("attention", model, samples[0], samples, dynamic_shapes=({1: Dim("length", max=16)},))
    assert "scaled_dot_product_attention" not in left
