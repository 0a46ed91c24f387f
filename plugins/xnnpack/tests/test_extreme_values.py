"""Inputs on which a program was right for its samples and wrong for others.

Each is tested twice: the export is right; and with the remedy off, verification fails it. Where the fault is
ExecuTorch's, that second test is the one that fails once they have mended it.
"""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import etx
from etx_builtins.precision import mending, mixed_ranges
from etx_plugin_xnnpack import _compat, outliers
from etx_plugin_xnnpack.workarounds import backend_passes

aten = torch.ops.aten


def export(model, x, recipe="fp32", **arguments):
    samples = [(x,), *((torch.randn_like(x) * x.std(),) for _ in range(7))] if recipe != "fp32" else None
    result = etx.export(model.eval(), (x,), f"xnnpack/{recipe}", calibration=samples, **arguments)
    return etx.Program(result.buffer, result.manifest)


def decibels(expected, actual):
    return 10 * math.log10(expected.detach().square().sum() / (expected.detach() - actual).square().sum())


@pytest.fixture
def detector(module_of):
    def forward(self, x):
        return torch.cat([self.boxes(x) * 640, self.scores(x).sigmoid()], -1)

    return module_of(forward, boxes=nn.Linear(16, 4), scores=nn.Linear(16, 10))


def test_boxes_and_scores_share_no_scale(detector, monkeypatch):
    x, other = torch.randn(2, 1, 50, 16)
    program = export(detector, x, "int8-static")
    assert decibels(detector(other)[..., 4:], program(other)[..., 4:]) > 35
    assert any("cat in (model) is left in float" in note for note in program.manifest["notes"])
    monkeypatch.setattr(mixed_ranges, "in_float", lambda model, **_: set())
    mended = export(detector, x, "int8-static")
    assert decibels(detector(other)[..., 4:], mended(other)[..., 4:]) > 35
    monkeypatch.setattr(mending, "_mended", lambda *_: None)
    with pytest.raises(etx.VerificationError, match="(?s)in piece 1, has collapsed to 1 value.*quantization loss"):
        export(detector, x, "int8-static")


@pytest.mark.parametrize(("weak_part_matters", "share"), [(True, 0.5), (False, 1)])
def test_inside_a_model_a_layer_is_float_only_if_the_shared_scale_would_harm(module_of, weak_part_matters, share):
    def forward(self, x):
        return self.last(torch.cat([self.first(x) * 500, x], -1))

    model = module_of(forward, first=nn.Linear(16, 16), last=nn.Linear(32, 8))
    model.last.weight.data[:, :16] /= 500 if weak_part_matters else 1
    manifest = export(model, torch.randn(20, 16), "int8-static", min_sqnr=30).manifest
    assert manifest["quantization"]["weight_share"] == share


def test_the_range_is_taken_after_a_clamp():
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6()), 30 * torch.randn(1, 3, 32, 32)
    program = export(model, x, "int8-static")
    assert len(program(x).unique()) > 240
    assert not program.manifest["delegation"]["fallback"]


def standardized(_, x):
    return (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-8)


def with_a_rounded_mean(_method, program):
    """The mean as one product with weights of 1/width."""

    def mean(match, x):
        width = x.meta["val"].shape[-1]
        return match.add(aten.linear.default, x, match.constants.add("mean", torch.full((1, width), 1 / width)))

    def rewrite(match):
        if match.node.target is aten.mean.dim:
            return mean(match, match["self"])
        centred = match.add(aten.sub.Tensor, match["input"], mean(match, match["input"]))
        return match.add(aten.rms_norm.default, centred, match["normalized_shape"], None, match["eps"])

    rule = etx.graph.Rule([aten.mean.dim, aten.layer_norm.default], rewrite)
    return etx.graph.make_pass(rule)(program, etx.Context()).program


@pytest.mark.parametrize(("kind", "width", "constant"), [("norm", 384, 3.3), ("formula", 400, 1.0)])
def test_a_constant_row_is_centred_to_zero(module_of, kind, width, constant):
    model = nn.LayerNorm(width, eps=1e-12).eval() if kind == "norm" else module_of(standardized)
    program = export(model, torch.randn(1, width))
    assert program.manifest["pass_results"]["xnnpack/layer-norm"] == "changed"
    assert not program(torch.full((1, width), constant)).any()
    planted = etx.get_recipe("xnnpack/fp32")
    planted.pre_edge_transform_passes = [with_a_rounded_mean]
    with pytest.raises(etx.VerificationError, match="(?s)constant.*the pass with_a_rounded_mean"):
        etx.export(model, (torch.randn(1, width),), planted)


def test_a_divisor_keeps_its_epsilon_in_int8(module_of):
    model = module_of(lambda m, x: m.layer(standardized(m, x)), layer=nn.Linear(8, 8))
    zeros = torch.zeros(16, 8)
    assert_close(export(model, torch.randn(16, 8), "int8-static")(zeros), model(zeros), atol=0.02, rtol=0)


def test_an_output_that_is_zero_but_for_rounding(module_of):
    model, x = module_of(lambda m, x: m.norm(x).mean(-1), norm=nn.InstanceNorm1d(8)), torch.randn(2, 8, 24)
    with pytest.warns(match="0 but for rounding"):
        assert export(model, x)(x).abs().max() < 1e-6


def test_a_tiny_output_is_still_judged(module_of):
    def halved(_method, program):
        (node,) = program.graph.find_nodes(op="call_function", target=aten.mul.Tensor)
        node.update_arg(1, 0.5e-7)
        program.graph_module.recompile()
        return program

    planted = etx.get_recipe("xnnpack/fp32")
    planted.pre_edge_transform_passes = [halved]
    with pytest.raises(etx.VerificationError, match="SQNR of 6.0 dB"):
        etx.export(module_of(lambda _, x: x.sin() * 1e-7), (torch.randn(64),), planted)


def test_a_norm_with_ones_as_the_example():
    assert export(nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 8)), torch.ones(1, 768))(torch.ones(1, 768)).any()


@pytest.mark.parametrize(
    ("clamps", "ends"),
    [
        ([nn.ReLU6(), nn.Dropout(), nn.ReLU()], (0, 6)),
        ([nn.Hardtanh(-2, 2), nn.Hardtanh(-50, 50), nn.Hardtanh(0.5, 9)], (0.5, 2)),
    ],
)
def test_clamps_in_a_row(monkeypatch, clamps, ends):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), *clamps), torch.randn(1, 3, 8, 8) / 4
    assert tuple(export(model, x)(400 * x).aminmax()) == ends
    monkeypatch.setattr(backend_passes, "FusedClamps", _compat.FuseActivationPass)
    with pytest.raises(etx.VerificationError, match="(?s)100 times as large.*lowering fault"):
        export(model, x)


def test_a_root_of_a_huge_value(module_of):
    functions = [torch.sqrt, lambda x: (2 / x).sqrt(), lambda x: (x.abs() * 0.5 + 1).relu().sqrt()]
    model = module_of(lambda _, x: [function(x) for function in functions])
    program, x = export(model, torch.rand(6) + 0.1), torch.tensor([0, 1e-30, 0.25, 1e38, 3.4e38, math.inf])
    torch.testing.assert_close(program(x), model(x))


def test_rounding_is_exact_at_every_size(module_of):
    model, halves = module_of(lambda _, x: x.round()), torch.arange(-8, 8) / 2
    sizes = 2.0 ** torch.arange(-140, 129.0)
    x = torch.cat([(halves + sizes[:, None]).flatten(), sizes * 1.7, *(halves.nextafter(halves + n) for n in (-1, 1))])
    program = export(model, torch.randn(2 * len(x)))
    assert not program.manifest["delegation"]["fallback"]
    x = torch.cat([x, -x])
    assert torch.equal(program(x), model(x))


def test_the_sinc_of_an_integer_is_no_false_alarm(module_of):
    program = export(module_of(lambda _, x: x.sinc()), torch.ones(4, dtype=torch.bool))
    found = program(torch.tensor([True, False] * 2))
    torch.testing.assert_close(found, torch.tensor([0.0, 1.0] * 2))


def test_rsqrt_at_zero(module_of):
    model, x = module_of(lambda _, x: x.rsqrt().clamp(max=10)), torch.tensor([0, 1e-40, 0.25, 3e38, math.inf])
    assert_close(export(model, torch.rand(5) + 0.1)(x), model(x))
    with pytest.raises(etx.VerificationError, match="is nan, where the model has 10, on a probe with zeros"):
        export(model, torch.rand(5) + 0.1, skip_passes=["xnnpack/rsqrt"])


@pytest.mark.parametrize("recipe", ["fp32", "int8-static"])
def test_group_norm_far_from_zero_stays_in_the_delegate(recipe):
    model, x = nn.Sequential(nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 1)), torch.randn(1, 8, 8, 8)
    program = export(model, x, recipe)
    assert decibels(model(x + 1000), program(x + 1000)) > (70 if recipe == "fp32" else 25)
    assert (program.manifest["delegation"]["partitions"], program.manifest["delegation"]["fallback"]) == (1, [])


@pytest.mark.parametrize(
    "layer", [nn.Linear(8, 8), nn.Conv1d(8, 8, 3), nn.Conv2d(8, 8, 3, padding="same"), nn.ConvTranspose2d(8, 8, 3)]
)
def test_a_layer_with_a_bias_called_twice(module_of, layer):
    model = module_of(lambda m, x: (m.layer(x), m.layer(x.tanh() / 8)), layer=layer)
    x = torch.randn([8] * max(layer.weight.dim(), 2))
    assert decibels(model(x)[1], export(model, x, "int8-static")(x)[1]) > 30
    with pytest.raises(etx.VerificationError, match="lowering fault|could not be loaded"):
        export(model, x, "int8-static", skip_passes=["xnnpack/shared-bias", "common/equalize", "common/gptq"])


def test_the_erf_form_for_the_tanh_form_fails():
    if _compat.has_tanh_gelu():
        assert export(nn.GELU("tanh"), torch.randn(8, 8), skip_passes=["xnnpack/tanh-gelu"], min_sqnr=100)
    else:
        with pytest.raises(etx.VerificationError, match="a negative constant"):
            export(nn.GELU("tanh"), torch.randn(8, 8), skip_passes=["xnnpack/tanh-gelu"])


def test_winograd_leaves_a_layer_that_one_huge_value_would_spoil(monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1))
    x = torch.randn(1, 3, 16, 16)
    program = export(model, x)
    assert "clamp the input" in program.manifest["pass_notes"]["xnnpack/winograd"][0]
    for mark in (1e9, -9999):
        x[0, 0, 5, 5] = mark
        assert_close(program(x)[:, :, [3, 7]], model(x)[:, :, [3, 7]])
    monkeypatch.setattr(outliers, "unbounded", lambda *_: set())
    with pytest.raises(etx.VerificationError, match="(?s)one value 1e.09 times the rest.*the pass xnnpack/winograd"):
        export(model, torch.randn(1, 3, 16, 16))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([nn.Hardtanh(-9, 9)], []),
        ([], [nn.ReLU(), nn.AdaptiveAvgPool2d(1)]),
        ([], [nn.Flatten(), nn.Dropout(), nn.Linear(32 * 16 * 4, 8)]),
    ],
)
def test_winograd_takes_a_layer_behind_a_clamp_or_before_all_positions_are_mixed(before, after):
    model = nn.Sequential(*before, nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3), *after)
    manifest = export(model, torch.randn(1, 3, 20, 8)).manifest
    assert manifest["pass_results"]["xnnpack/winograd"] == "changed"
    assert "one value 1e+09 times the rest" in manifest["verification"]["coverage"]["values"]


def test_a_pass_of_the_backend_that_has_work_only_after_another():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.BatchNorm1d(8), nn.Linear(8, 4)), torch.randn(2, 8)
    assert_close(export(model, x)(x * 2), model(x * 2))


def test_what_executorch_fails_to_lower(monkeypatch):
    norms, prelu, x = nn.Sequential(nn.BatchNorm1d(8), nn.BatchNorm1d(8)), nn.PReLU(), torch.randn(2, 8)
    for model in (norms, prelu):
        assert_close(export(model, x)(x * 2), model(x * 2))
    monkeypatch.setattr(backend_passes, "NormsInARow", _compat.DecomposeBatchNorm)
    for model in (norms, prelu):
        with pytest.raises(etx.ExportError, match="Lowering failed"):
            export(model, x, skip_passes=["xnnpack/prelu"])


@pytest.mark.parametrize("recipe", ["fp32", "int8-dynamic"])
def test_buffers_that_shift(module_of, recipe):
    def forward(self, x):
        old = self.b.clone()
        self.b.copy_(self.a)
        self.a.copy_(self.layer(x))
        return old.view(4)

    model = module_of(forward, b=torch.ones(1, 4), a=torch.zeros(1, 4), layer=nn.Linear(4, 4))
    program = export(model, torch.randn(1, 4), recipe)
    for x in torch.randn(5, 1, 4):
        assert_close(program(x), model(x), atol=0.05, rtol=0)


def test_a_quantized_program_is_probed_against_the_quantized_graph():
    """Saturation is no alarm. A backend that loses a clamp which no sample reached is."""

    def without_the_clamp(_method, program):
        for node in program.graph.find_nodes(op="call_function", target=_compat.edge.clamp.default):
            node.args = (node.args[0], None, 1e30)
        return program

    class Clamped(nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(-8, 8)

    model, x = Clamped(16, 16).eval(), torch.randn(8, 16)
    assert len(export(model, x, "int8-static").manifest["verification"]["coverage"]["values"]) == 7
    planted = etx.get_recipe("xnnpack/int8-dynamic")
    planted.lowering_recipe.edge_transform_passes = [without_the_clamp]
    with pytest.raises(etx.VerificationError, match="(?s)where the quantized graph has.*the pass without_the_clamp"):
        etx.export(model, (x,), planted)


def test_tanh_gelu_of_values_whose_cube_overflows():
    x = torch.tensor([1e8, 1e11, 1e13, 1e15, -1e11, -1e15, 1.0, -1.0])
    assert_close(export(nn.GELU("tanh"), torch.randn(8))(x), nn.GELU("tanh")(x))
