"""The plugin's rewrites keep the model's results, at any values and shapes."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn
from torch.nn import functional as F

from etx.testing import check_pass

aten = torch.ops.aten
FLOAT = torch.finfo(torch.float32)
few = settings(max_examples=25, deadline=None, derandomize=True, database=None)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def alpha_forms(x, y, alpha, number):
    """Each result, with its scaled operand."""
    wide = x.expand(torch.broadcast_shapes(x.shape, y.shape))
    return [
        (torch.add(x, y, alpha=alpha), y),
        (torch.sub(x, y, alpha=alpha), y),
        (torch.subtract(x, y, alpha=alpha), y),
        (torch.rsub(x, y, alpha=alpha), x),
        (torch.rsub(x, number, alpha=alpha), x),
        (wide.clone().add_(y, alpha=alpha), y),
        (wide.clone().subtract_(y, alpha=alpha), y),
        (torch.add(x, number, alpha=alpha), number),
        (aten.sub.Scalar(x, number, alpha), number),
    ]


@st.composite
def operands(draw):
    shapes = draw(arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=9)).input_shapes
    return tuple(torch.tensor(draw(arrays.arrays("float32", shape, elements=st.floats(width=32)))) for shape in shapes)


numbers = st.floats(width=32, allow_nan=False, allow_infinity=False) | st.integers(-1000, 1000)


@few
@given(operands(), numbers.filter(lambda alpha: alpha != 1), numbers)
@example((torch.tensor([1.0, -FLOAT.max, torch.nan]), torch.tensor([torch.inf, FLOAT.max, 1.0])), 0, 3)
@example((torch.tensor([0.0]), torch.tensor([FLOAT.tiny])), 1e30, 1e-46)  # The number is 0 in float32.
def test_expand_alpha_differs_by_no_more_than_the_products_rounding(inputs, alpha, number):
    model = Calls(lambda x, y: [result for result, _ in alpha_forms(x, y, alpha, number)])
    program = check_pass("samsung/expand-alpha", model, tuple(map(torch.zeros_like, inputs))).program
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    assert not any("alpha" in node.kwargs or len(node.args) > 2 for node in calls)
    for actual, (expected, scaled) in zip(program.module()(*inputs), alpha_forms(*inputs, alpha, number), strict=True):
        scaled = torch.as_tensor(scaled, dtype=torch.float32)
        product = (scaled * alpha).abs()
        rounding = FLOAT.eps * (product.double() + expected.abs().double()) + FLOAT.smallest_normal * FLOAT.eps
        is_near = ((actual.double() - expected.double()).abs() <= rounding) & expected.isfinite()
        # A fused multiply-add, which PyTorch uses on some processors, survives a product that overflows.
        overflows = product.isinf() & scaled.isfinite()
        assert (is_near | (actual == expected) | (actual.isnan() & expected.isnan()) | overflows).all()


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (torch.ones(2), torch.tensor([200, 100], dtype=torch.uint8)),
        (torch.ones(2, dtype=torch.int32), torch.tensor([100, -100], dtype=torch.int8)),
        (torch.ones(2, dtype=torch.float64), torch.tensor([3e38, 0.1])),
    ],
)
def test_expand_alpha_declines_a_product_in_a_narrower_type(x, y):
    result = check_pass("samsung/expand-alpha", Calls(lambda x, y: torch.add(x, y, alpha=3)), (x, y), atol=0, rtol=0)
    assert (result.changed, len(result.declined)) == (False, 1)


@few
@given(
    arrays.arrays("float32", st.tuples(*map(st.integers, (1, 1, 5, 5), (2, 2, 9, 9))), elements=st.floats(width=32)),
    st.tuples(*[st.sampled_from([0.5, 1.0, 1.3, 1.5, 2.0, 3.0])] * 2),
    st.tuples(st.integers(2, 3), st.sampled_from([None, 1, 2, 3, (1, 2)]), st.integers(0, 1)),
    st.booleans(),
)
def test_plain_arguments_change_no_value(values, factors, window, flag):
    def forward(x, _):
        return [
            F.interpolate(x, scale_factor=factors),
            F.interpolate(x, scale_factor=factors, mode="bilinear", align_corners=flag),
            F.max_pool2d(x, *window, dilation=1 + flag, ceil_mode=True),
            F.avg_pool2d(x, *window, ceil_mode=True, count_include_pad=flag),
            x.permute(0, -1, 1, -2),
        ]

    x = torch.tensor(values)
    result = check_pass(
        "samsung/plain-arguments", Calls(forward), (torch.randn(x.shape), torch.ones(1)), atol=0, rtol=0
    )
    assert result.changed
    actual = result.program.module()(x, torch.ones(1))
    torch.testing.assert_close(list(actual), forward(x, None), atol=0, rtol=0, equal_nan=True)


def test_in_float16_a_product_with_alpha_does_not_overflow_before_the_sum_does(sdk):
    def forms(x, y):
        sums = [torch.add(x, y, alpha=3), x.clone().add_(y, alpha=3), torch.add(x, 30_000, alpha=3)]
        return [*sums, torch.sub(x, y, alpha=-3), torch.rsub(y, x, alpha=-3), torch.rsub(y, -60_000, alpha=-3)]

    x, y = torch.full((2,), -60_000.0), torch.full((2,), 30_000.0)
    small = (torch.randn(2), torch.randn(2))
    program = check_pass("samsung/expand-alpha", Calls(forms), small, recipe="samsung/enn-fp16").program
    for result in program.graph_module(x.half(), y.half()):
        torch.testing.assert_close(result, torch.full((2,), 30_000.0).half())
