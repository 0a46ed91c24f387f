"""Each rewrite keeps the results, for values of any size and for any shape."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from etx.testing import check_pass
from etx_plugin_xnnpack import _compat

SIZES, SMALL, FLAGS = st.integers(1, 9), st.integers(1, 3), st.booleans()
EPSILONS = st.sampled_from([1e-5, 1e-12])


def test_attention(holds, module_of):
    def build(draw):
        rows, columns, heads, groups = draw(SIZES), draw(SIZES), draw(SMALL), draw(SMALL)
        kind, hidden = draw(st.sampled_from([None, "causal", "boolean", "additive"])), torch.rand(rows, columns) < 0.6
        masks = {"boolean": ~hidden, "additive": torch.zeros(rows, columns).masked_fill(hidden, -torch.inf)}

        def forward(m, q, k, v):
            return F.scaled_dot_product_attention(
                q.tanh(), k.tanh(), v, m.mask, is_causal=kind == "causal", enable_gqa=True
            )

        return module_of(forward, mask=masks.get(kind)), (2, heads * groups, rows, 4), *[(2, heads, columns, 4)] * 2

    holds("xnnpack/attention", build)


def test_depthwise(holds):
    def build(draw):
        kernel, stride = (draw(st.integers(6, 7)), draw(st.integers(5, 7))), (draw(SMALL), draw(SMALL))
        return nn.Conv2d(2, 2, kernel, stride, draw(st.integers(0, 4)), groups=2), (
            1,
            2,
            6 + draw(SIZES),
            6 + draw(SIZES),
        )

    holds("xnnpack/depthwise", build)


def test_winograd(holds):
    def build(draw):
        layer = nn.Conv2d(32, 32, 3, padding=draw(st.integers(0, 2)), bias=draw(FLAGS))
        layers = nn.Conv2d(2, 32, 1), nn.Hardtanh(-50, 50), layer
        return nn.Sequential(*layers), (draw(SMALL), 2, draw(st.integers(10, 21)), 8 + draw(SIZES))

    holds("xnnpack/winograd", build, recipe="xnnpack/fp32", options={"cpu": "avx2"})


def test_patches(holds):
    def build(draw):
        layer = nn.Conv2d(2, 32, (1 + draw(SMALL), draw(SMALL)), (draw(SMALL), draw(SMALL)), draw(st.integers(0, 2)))
        return layer, (draw(SMALL), 2, 3 + draw(SIZES), 3 + draw(SIZES))

    holds("xnnpack/patches", build, recipe="xnnpack/fp32", options={"cpu": "avx2"})


def test_windows(holds):
    def build(draw):
        return nn.Conv1d(64, 64, draw(SMALL), draw(SMALL), draw(st.integers(0, 2))), (draw(SMALL), 64, 2 + draw(SIZES))

    holds("xnnpack/windows", build)


def test_transposes(holds, module_of):
    def build(draw):
        sizes, order = [draw(SMALL) for _ in range(4)], draw(st.permutations(range(4)))
        model = module_of(
            lambda m, x: (x.permute(0, 3, 1, 2) * m.gain).permute(order), gain=torch.randn(sizes[3], 1, 1)
        )
        return model, sizes

    holds("xnnpack/transposes", build)


def test_views(holds, module_of):
    model = module_of(lambda _, x: x.unsqueeze(1).clone().flatten(0, 1)[None][0].neg())
    holds("xnnpack/views", lambda draw: (model, (draw(SIZES), draw(SIZES))))


def test_layer_norm(holds, module_of):
    def build(draw):
        width = draw(st.integers(3, 400))
        norms = [nn.LayerNorm(width, draw(EPSILONS)), nn.RMSNorm(width, draw(EPSILONS))]
        return draw(st.sampled_from([*norms, module_of(lambda _, x: x.mean(-1, True))])), (draw(SIZES), width)

    holds("xnnpack/layer-norm", build, tolerance=1e-3)


def test_group_norm(holds):
    def build(draw):
        groups, sizes = draw(SMALL), [2 + draw(SIZES) for _ in range(draw(st.integers(1, 2)))]
        channels = groups * draw(SMALL)
        norm = draw(
            st.sampled_from(
                [nn.GroupNorm(groups, channels), getattr(nn, f"InstanceNorm{len(sizes)}d")(channels, affine=True)]
            )
        )
        for parameter in norm.parameters():
            parameter.data.normal_()
        return norm, (draw(SMALL), channels, *sizes)

    holds("xnnpack/group-norm", build, tolerance=1e-3)


def test_prelu(holds):
    def build(draw):
        channels = draw(SIZES)
        return nn.PReLU(channels, draw(st.sampled_from([0.25, -2.0, 0.0]))), (draw(SIZES), channels, *[2] * draw(FLAGS))

    holds("xnnpack/prelu", build)


@pytest.mark.skipif(_compat.has_tanh_gelu(), reason="this ExecuTorch needs no rewrite")
def test_tanh_gelu(holds):
    holds("xnnpack/tanh-gelu", lambda draw: (nn.GELU("tanh"), (draw(SIZES), draw(SIZES))))


def test_rsqrt(holds, module_of):
    holds("xnnpack/rsqrt", lambda draw: (module_of(lambda _, x: x.abs().rsqrt().clamp(max=1e9)), (draw(SIZES),)))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(16, 40), st.integers(8, 20), st.sampled_from([0.0, 1e-30, 1.0, 1e30]))
def test_each_row_of_a_table_is_within_half_a_step(rows, columns, size):
    table = nn.Embedding(rows, columns)
    table.weight.data *= size * torch.logspace(-3, 3, rows)[:, None]
    steps, every = table.weight.detach().abs().amax(1, keepdim=True) / 127, torch.arange(rows)
    result = check_pass("xnnpack/embeddings", table, (every,), atol=float(steps.max()))
    assert result.changed
    assert ((result.program.module()(every)[0] - table.weight).abs() <= 0.501 * steps).all()
