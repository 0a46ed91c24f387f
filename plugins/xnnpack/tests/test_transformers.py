"""What language models need, matched by structure."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import etx
from etx.testing import Tester

IDS = (torch.randint(1000, (1, 16), generator=torch.Generator().manual_seed(0)),)


class Transposed(nn.Module):
    """Laid out like GPT-2's Conv1D."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(32, 48) / 6), nn.Parameter(torch.randn(48))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(*x.shape[:-1], 48)


@pytest.mark.parametrize("recipe", ["xnnpack/fp32", "xnnpack/int8-dynamic"])
def test_products_with_constants_become_linears(module_of, recipe):
    parts = {"a": Transposed(), "w": nn.Parameter(torch.randn(48, 48) / 7)}
    model = module_of(lambda self, x: (self.a(x) @ self.w).relu() @ self.w.t(), **parts)
    shapes = ({1: Dim("length", max=20)},)
    manifest = etx.export(model, (torch.randn(1, 5, 32),), recipe, dynamic_shapes=shapes).manifest
    assert (manifest["operators"], manifest["quantization"]["weight_share"]) == ([], "int8" in recipe)


def test_a_product_with_an_input_or_a_factor_is_left_alone(module_of):
    parts = {"w": nn.Parameter(torch.randn(4, 4)), "b": nn.Parameter(torch.randn(4))}
    model = module_of(lambda self, x: torch.addmm(self.b, x, self.w, alpha=2) @ x + torch.addmm(x, x, self.w), **parts)
    Tester(model, (torch.randn(4, 4),), "xnnpack/fp32").export().check_not("linear").run_method_and_compare_outputs()


def language_model(tied):
    model = nn.Sequential(nn.Embedding(1000, 128), nn.LayerNorm(128), nn.Linear(128, 1000, bias=False)).eval()
    if tied:
        model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int8-static", "int4-grouped"])
def test_embedding_tables_are_quantized_unless_turned_off(recipe):
    model = language_model(tied=False)
    on, off = (
        etx.export(model, IDS, f"xnnpack/{recipe}", options={"quantize_embeddings": flag}, calibration=[IDS]).manifest
        for flag in (True, False)
    )
    assert off["bytes"] - on["bytes"] > 0.98 * 3 * 128_000
    assert on["quantization"]["weight_share"] > 0.99 > off["quantization"]["weight_share"]
    assert on["verification"]["sqnr_db"] > off["verification"]["sqnr_db"] - 4
    assert all(operator.startswith(("aten::", "dim_order_ops::")) for operator in on["operators"])


def test_a_model_of_only_a_table_is_held_to_the_quantized_floor():
    manifest = etx.export(nn.Embedding(1000, 32), IDS, "xnnpack/int8-dynamic").manifest
    assert 40 < manifest["verification"]["sqnr_db"] < 60
    assert manifest["warnings"] == []


@pytest.mark.parametrize(("recipe", "width"), [("xnnpack/fp32", 4), ("xnnpack/int8-dynamic", 1)])
def test_tied_weights_are_stored_once_and_the_file_runs_on_the_stock_runtime(recipe, width, tmp_path):
    from executorch.runtime import Runtime, Verification

    model = language_model(tied=True)
    result = etx.export(model, IDS, recipe)
    assert result.manifest["bytes"] < 1.2 * width * 128_000
    program = Runtime.get().load_program(result.save(tmp_path / "a.pte"), verification=Verification.InternalConsistency)
    method, expected = program.load_method("forward"), model(*IDS)
    for _ in range(2):
        assert (method.execute(IDS)[0] - expected).norm() < 0.02 * expected.norm()


def test_static_quantization_leaves_masks_and_the_residual_stream_in_float(module_of):
    def forward(self, x, mask):
        scores = self.q(x) @ x.transpose(1, 2) * 0.2 + (1 - mask[:, None].float()) * -1e9
        h = self.v(scores.softmax(-1) @ x)
        h = 0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * h.pow(3))))
        return self.norm(self.out(h) + x)

    layers = {name: nn.Linear(32, 32) for name in ("q", "v", "out")}
    samples = [(torch.randn(2, 8, 32), (torch.arange(8) < torch.tensor([[5], [8]])).long()) for _ in range(4)]
    model = module_of(forward, norm=nn.LayerNorm(32), **layers)
    manifest = etx.export(model, samples[0], "xnnpack/int8-static", calibration=samples).manifest
    assert manifest["verification"]["sqnr_db"] > 45
    assert manifest["quantization"]["weight_share"] == 1


def test_a_convolutional_networks_additions_are_still_quantized(module_of):
    model = module_of(
        lambda self, x: self.b(self.a(x) + x).flatten(1).softmax(1), a=nn.Conv2d(4, 4, 1), b=nn.Conv2d(4, 4, 1)
    )
    graph = Tester(model, (torch.randn(1, 4, 4, 4),), "xnnpack/int8-static").quantize().export().get_artifact().graph
    (add,) = graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
    assert all("quantize" in str(node.target) for node in (*add.args, *add.users))


def test_a_convolution_just_before_a_softmax_is_quantized():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Softmax(1)), (torch.randn(1, 4, 4, 4),)
    manifest = etx.export(model, x, "xnnpack/int8-static", calibration=[x], verify=False).manifest
    assert manifest["quantization"]["weight_share"] == 1
