"""Each shared pass keeps the results, for values of any size and for any shape."""

import math

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from etx.testing import check_pass

SIZES = st.integers(1, 9)
WIDTHS = st.integers(2, 12)
FACTORS = st.sampled_from([0.5, -3.0, 1e-6, 1e6, 0.0])


def test_linears(holds, module_of):
    def build(draw):
        rows, width, columns = draw(SIZES), draw(SIZES), draw(SIZES)
        forward = draw(st.sampled_from([lambda m, x: x @ m.w, lambda m, x: torch.addmm(m.b, x, m.w)]))
        return module_of(forward, w=torch.randn(width, columns), b=torch.randn(columns)), (rows, width)

    holds("common/linears", build)


def test_simplify(holds, module_of):
    def forward(m, x):
        table = torch.arange(x.shape[-1]).float().cos() * m.gain
        return ((x.clone() * 1 + 0).expand_as(x) / 1 - table).abs() + (x - table).abs().contiguous()

    holds(
        "common/simplify",
        lambda draw: (module_of(forward, gain=torch.tensor(draw(FACTORS))), (draw(SIZES), draw(SIZES))),
    )


def test_adding_zero_stays_where_the_sign_of_zero_shows(module_of):
    model = module_of(lambda _, x: torch.atan2(x + 0, torch.tensor(-1.0)))
    assert check_pass("common/simplify", model, (-torch.zeros(2),)).program.module()(-torch.zeros(2))[0][0] > 3


def test_batch_norm(holds):
    def build(draw):
        channels = draw(SIZES)
        norm = nn.BatchNorm1d(channels, eps=draw(st.sampled_from([1e-5, 1e-3])))
        norm.running_var.uniform_(0, draw(st.sampled_from([1e-9, 1.0, 1e6])))
        norm.running_mean.normal_(0, 10)
        return nn.Sequential(nn.Conv1d(3, channels, 3, bias=draw(st.booleans())), norm), (
            draw(SIZES),
            3,
            2 + draw(SIZES),
        )

    holds("common/batch-norm", build)


def test_gelu(holds, module_of):
    forms = [
        lambda _, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
        lambda _, x: 0.5 * x * (1 + torch.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))),
    ]
    holds("common/gelu", lambda draw: (module_of(draw(st.sampled_from(forms))), (draw(SIZES), draw(SIZES))))


def test_fold_scales(holds, module_of):
    def build(draw):
        width, factor = draw(WIDTHS), draw(FACTORS)
        model = module_of(
            lambda m, x: m.layer(x) * m.gain / 3 - factor, layer=nn.Linear(4, width), gain=torch.randn(width) * factor
        )
        return model, (draw(SIZES), 4)

    holds("common/fold-scales", build)


def test_first_token(holds, module_of):
    def build(draw):
        length, width, causal = draw(WIDTHS), draw(WIDTHS), draw(st.booleans())
        position = draw(st.integers(-length, length - 1))

        def forward(m, x):
            x = x.tanh()
            return m.last(F.scaled_dot_product_attention(m.first(x), x, x, is_causal=causal) + x)[:, position]

        return module_of(forward, first=nn.Linear(width, width), last=nn.Linear(width, 3)), (draw(SIZES), length, width)

    holds("common/first-token", build)
