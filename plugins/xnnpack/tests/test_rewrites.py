"""Each rewrite for speed: that it happens, and that the runtime then computes what the model does."""

import collections
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import etx
from etx_plugin_xnnpack import taps

BATCH, LENGTH = {"x": {0: Dim("batch", max=3)}}, {"x": {1: Dim("length", max=9)}}


def export(model, x, recipe="fp32", dynamic=None, options=None, **arguments):
    """Verified on the runtime, to 90 dB in float. Gives the manifest, and the operators that reach the partitioner."""
    seen = []
    chosen = etx.get_recipe(f"xnnpack/{recipe}", **options or {})

    def look(_method, program):
        seen[:] = [program]
        return program

    chosen.lowering_recipe.edge_transform_passes = [look]
    samples = [(x,), *((torch.randn_like(x),) for _ in range(3))]
    floor = 90 if recipe == "fp32" else 22
    result = etx.export(model, (x,), chosen, calibration=samples, dynamic_shapes=dynamic, min_sqnr=floor, **arguments)
    nodes = collections.defaultdict(list)
    for node in seen[0].graph.nodes:
        if node.op == "call_function" and "." in node.target.__name__:
            nodes[node.target.__name__.split(".")[1]].append(node)
    return result.manifest, nodes


def is_whole(manifest):
    return manifest["delegation"]["partitions"] == 1 and not manifest["delegation"]["fallback"]


def after_a_layer(layer):
    """``winograd`` leaves a layer alone that a huge input value can reach."""
    return nn.Sequential(nn.Conv2d(layer.in_channels, layer.in_channels, 1), nn.ReLU6(), layer)


def unremarkable(model):
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and "num_batches" not in name:
            tensor.uniform_(0.5, 1.5)
    return model.eval()


@given(st.integers(1, 12), st.integers(1, 12))
@settings(max_examples=15, deadline=None)
def test_the_pieces_of_a_kernel_hold_every_tap(height, width):
    pieces = [set(itertools.product(*piece)) for piece in taps.cover(height, width)]
    assert set().union(*pieces) == set(itertools.product(range(height), range(width)))
    assert max(map(len, pieces)) <= 25


@pytest.mark.parametrize(
    ("settings", "size", "recipe", "dynamic"),
    [
        ({"kernel_size": 7, "padding": 3}, (9, 9), "fp32", BATCH),
        ({"kernel_size": 7, "padding": 3}, (9, 9), "int8-static", None),
        ({"kernel_size": (6, 9), "padding": (1, 0), "stride": (2, 3), "bias": False}, (11, 14), "fp32", None),
        ({"kernel_size": 8, "padding": "same", "dilation": 2}, (3, 5), "fp32", BATCH),
        ({"kernel_size": 31, "padding": 15, "stride": 2}, (20,), "fp32", None),
    ],
)
def test_depthwise(module_of, settings, size, recipe, dynamic):
    layer = (nn.Conv2d if len(size) == 2 else nn.Conv1d)(4, 4, groups=4, **settings)
    model = module_of(lambda self, x: self.layer(x), layer=layer)
    _, nodes = export(model, torch.randn(2, 4, *size), recipe, dynamic)
    assert len(nodes["convolution"]) > 1
    assert all(node.args[1].meta["val"][0].numel() <= 25 for node in nodes["convolution"])


@pytest.mark.parametrize(("rows", "padding", "dynamic", "products"), [(17, 1, BATCH, 6), (15, 0, None, 4)])
def test_winograd(module_of, rows, padding, dynamic, products):
    model = module_of(lambda self, x: self.layer(x).relu(), layer=after_a_layer(nn.Conv2d(64, 65, 3, padding=padding)))
    _, nodes = export(model, torch.randn(2, 64, rows, 8), dynamic=dynamic)
    assert [node.args[1].meta["val"].shape[2:] for node in nodes["convolution"]].count((1, 3)) == products


def test_winograd_is_not_for_int8_and_keeps_within_its_growth(module_of):
    model = module_of(lambda self, x: self.layer(x), layer=after_a_layer(nn.Conv2d(320, 320, 3)))
    assert len(export(model, torch.randn(1, 320, 10, 3))[1]["convolution"]) == 2
    assert "xnnpack/winograd" not in {spec.name: spec for spec in etx.list_recipes()}["xnnpack/int8-static"].passes


@pytest.mark.parametrize(("recipe", "dynamic"), [("fp32", BATCH), ("int8-dynamic", None)])
def test_windows(module_of, recipe, dynamic):
    shapes = [(3, 1, 1), (3, 2, 0), (2, 3, 1), (4, 2, 0)] if recipe == "fp32" else [(3, 2, 1)]
    model = module_of(lambda self, x: self.body(x), body=nn.Sequential(*(nn.Conv1d(64, 64, *s) for s in shapes)))
    manifest, nodes = export(model, torch.randn(2, 64, 46), recipe, dynamic, passes=["xnnpack/windows"])
    assert len(nodes["linear"]) == len(shapes)
    assert dynamic or is_whole(manifest)


@pytest.mark.parametrize(
    ("shapes", "size"),
    [
        ([(7, 2, 3), (3, 1, 1), (1, 2, 0), (2, 2, 0)], (2, 37, 21)),
        ([((2, 5), (3, 1), (1, 0)), ((1, 3), 1, (0, 1)), ((4, 2), (2, 3), 2), ((3, 1), 1, 0)], (1, 14, 13)),
    ],
)
def test_patches(module_of, shapes, size):
    convolutions = [nn.Conv2d(32, 32, *shape, bias=index % 2) for index, shape in enumerate(shapes)]
    model = module_of(lambda self, x: self.body(x).relu(), body=nn.Sequential(*convolutions))
    manifest, nodes = export(model, torch.randn(size[0], 32, *size[1:]), options={"cpu": "avx2"})
    products = [node.args[1].meta["val"] for node in nodes["convolution"] if node.args[-1] == 1]
    assert {weight.shape[2:] for weight in products} == {(1, 1)}
    assert is_whole(manifest)


@pytest.mark.parametrize(("dynamic", "rewritten"), [(None, 1), (BATCH, 0)])
def test_patches_are_for_wide_layers_of_static_shape(module_of, dynamic, rewritten):
    model = module_of(lambda self, x: self.body(x), body=nn.Sequential(nn.Conv1d(2, 256, 3), nn.Conv1d(256, 8, 3)))
    manifest, nodes = export(model, torch.randn(2, 2, 9), dynamic=dynamic, options={"cpu": "avx2"})
    assert (len(nodes["linear"]), len(nodes["convolution"])) == (rewritten, 2 - rewritten)
    assert is_whole(manifest)


@pytest.mark.parametrize(("recipe", "dynamic"), [("fp32", LENGTH), ("int8-dynamic", None)])
def test_simplify_and_views_leave_one_partition(module_of, recipe, dynamic):
    def forward(self, x):
        table = torch.arange(8).float().cumsum(0).cos()
        x = self.first(x.to(torch.float32).contiguous().expand_as(x) * 1 + table)
        x = (x.sigmoid() + x.sigmoid()).view(1, x.shape[1], 2, 4).unsqueeze(0).clone()
        return self.last(x.reshape(1, -1, 8))

    model = module_of(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    manifest, nodes = export(model, torch.randn(1, 5, 8), recipe, dynamic)
    assert is_whole(manifest)
    assert len(nodes["sigmoid"]) == 1


def test_simplify_leaves_state_and_writes_alone(module_of):
    def forward(self, x):
        self.total.add_(1)
        copy = x.clone()
        copy[:, 0] += 5
        return copy * (self.total * 2) + x, x.clone()

    assert export(module_of(forward, total=torch.ones(4)), torch.randn(2, 4))[0]["verification"]["status"] == "passed"


GELUS = {
    "erf": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "cube": lambda x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0)))),
}


@pytest.mark.parametrize(("form", "recipe", "dynamic"), [("erf", "int8-static", None), ("cube", "fp32", LENGTH)])
def test_gelu(module_of, form, recipe, dynamic):
    model = module_of(lambda self, x: GELUS[form](self.layer(x)), layer=nn.Linear(8, 8))
    manifest, nodes = export(model, torch.randn(1, 5, 8) * 3, recipe, dynamic)
    assert not nodes.keys() & {"erf", "tanh"}
    assert is_whole(manifest)


def test_what_is_nearly_gelu_stays(module_of):
    model = module_of(lambda self, x: x * 0.5 * (1.0 + torch.erf(x / 1.42)))
    assert "gelu" not in export(model, torch.randn(5, 8))[1]


class Block(nn.Module):
    """ConvNeXt's."""

    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.LayerNorm(8)
        self.up, self.down, self.gamma = nn.Linear(8, 16), nn.Linear(16, 8), nn.Parameter(torch.ones(8))

    def forward(self, x):
        y = self.down(F.gelu(self.up(self.norm(self.mix(x).permute(0, 2, 3, 1)))))
        return x + y.permute(0, 3, 1, 2) * self.gamma.reshape(1, -1, 1, 1)


@pytest.mark.parametrize(("recipe", "dynamic"), [("fp32", BATCH), ("int8-dynamic", None), ("int8-static", None)])
def test_scales_norms_and_transposes(module_of, recipe, dynamic):
    stem = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8))
    model = unremarkable(module_of(lambda self, x: self.body(x), body=nn.Sequential(stem, Block(), Block())))
    manifest, nodes = export(model, torch.randn(2, 3, 5, 6), recipe, dynamic)
    assert not any("norm" in name for name in nodes)
    assert is_whole(manifest)
    if recipe == "fp32":
        assert len(nodes["mul"]) == 4  # Each norm's division and weight. The layer scales have gone.


def test_transposes_cancel(module_of):
    model = module_of(lambda self, x: x.transpose(1, 2).permute(0, 2, 1).sigmoid().permute(2, 0, 1).transpose(0, 1))
    assert len(export(model, torch.randn(2, 3, 4), dynamic=LENGTH)[1]["permute_copy"]) == 1


def test_a_norm_of_values_far_from_zero(module_of):
    model = unremarkable(
        module_of(lambda self, x: self.rms(self.norm(x + 30)), norm=nn.LayerNorm(64), rms=nn.RMSNorm(64))
    )
    assert is_whole(export(model, torch.randn(1, 5, 64), dynamic=LENGTH)[0])


class Encoder(nn.Module):
    def __init__(self, position, causal):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.norm, self.position, self.causal = nn.LayerNorm(16), position, causal

    def forward(self, x):
        heads = [layer(x).view(1, -1, 2, 8).transpose(1, 2) for layer in (self.q, self.k, self.v)]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=self.causal).transpose(1, 2).reshape(1, -1, 16)
        return self.norm(x + self.out(mixed))[:, self.position]


@pytest.mark.parametrize(
    ("position", "causal", "recipe", "dynamic", "whole"),
    [(0, False, "int8-dynamic", LENGTH, 2), (-1, True, "fp32", LENGTH, 2), (2, True, "fp32", None, 3)],
)
def test_first_token(position, causal, recipe, dynamic, whole):
    _, nodes = export(unremarkable(Encoder(position, causal)), torch.randn(1, 5, 16), recipe, dynamic)
    rows = [str(node.meta["val"].shape[1]) for node in nodes["linear"] if node.meta["val"].shape[-1] == 16]
    assert len(rows) - rows.count("1") == whole


def test_a_model_that_is_only_a_norm_has_no_layer_to_miss(module_of):
    with pytest.warns(etx.EtxWarning, match="no layer"):
        etx.export(nn.LayerNorm(8).eval(), (torch.randn(2, 8),), "xnnpack/int8-dynamic")


def test_as_strided_leaves_the_rest_of_the_graph_to_the_passes(module_of):
    block = nn.Sequential(after_a_layer(nn.Conv2d(32, 32, 3, padding=1)), nn.BatchNorm2d(32), nn.ReLU())
    model = module_of(lambda m, x: m.norm(m.block(x).as_strided((4, 16), (70, 3))), block=block, norm=nn.LayerNorm(16))
    manifest, _ = export(unremarkable(model), torch.randn(1, 32, 8, 8), options={"cpu": "avx2"})
    changed = {name for name, result in manifest["pass_results"].items() if result == "changed"}
    assert changed >= {"common/batch-norm", "xnnpack/winograd", "xnnpack/layer-norm"}


def test_a_models_own_tanh_gelu_is_not_computed_as_the_erf_form():
    manifest, _ = export(nn.GELU("tanh"), torch.randn(8, 64) * 2)
    assert is_whole(manifest)
    assert manifest["verification"]["max_abs_error"] < 1e-5
