"""Operators that stay on the runtime's own kernels are rewritten into those kernels' fast forms."""

import math

import pytest
import torch
from torch import rand, randint, randn
from torch.export import Dim

import etx

SIZES = (3, 8, 20, 12)


def exported(model, *inputs, **settings):
    result = etx.export(model, inputs, "xnnpack/fp32", **settings)
    left = {entry["op"].split(".")[1] for entry in result.manifest["delegation"]["fallback"]}
    return etx.Program(result.buffer, result.manifest), left


def with_gaps():
    x = randn(SIZES)
    for value in (math.nan, math.inf, -math.inf, 3e38):
        x[rand(SIZES) < 0.05] = value
    return x


def test_a_selection_removes_a_nan_only_where_it_is_not_chosen(module_of):
    def forward(_, x, y, mask):
        masks = [mask, mask[0, 0, 0], mask[:, :1, :, :1], mask[0, 0], mask[..., :1], mask[:1], mask[0, 0, 0, :1]]
        return [
            *(x.masked_fill(part, -1e4) for part in masks),
            *(torch.where(part, x, y) for part in masks[1:3]),
            *(torch.where(masks[2], y[0, 0], x), torch.where(masks[1], 2, x), x.masked_fill(masks[3], y[0, 0, 0, 0])),
            *(x.nan_to_num(), x.nan_to_num(1, 2, -3), x.nan_to_num(neginf=0)),
        ]

    model = module_of(forward)
    program, left = exported(model, randn(SIZES), randn(SIZES), rand(SIZES) < 0.5)
    assert "index_select" in left
    for share in (0, 0.3, 1):
        inputs = with_gaps(), with_gaps(), rand(SIZES) < share
        torch.testing.assert_close(program(*inputs), model(*inputs), rtol=0, atol=0, equal_nan=True)


def test_gathers_and_scatters_along_each_axis(module_of):
    def forward(_, x, index):
        return [
            *(x.gather(axis, index) for axis in range(4)),
            *(x.scatter_add(axis, index, x * 2) for axis in range(-4, 0)),
            *(x.index_add(axis, index.flatten()[:size], x, alpha=axis) for axis, size in enumerate(SIZES)),
        ]

    model = module_of(forward)
    program, left = exported(model, randn(SIZES), randint(3, SIZES))
    assert not left & {"gather", "index_put"}
    inputs = randn(SIZES), randint(3, SIZES)
    torch.testing.assert_close(program(*inputs), model(*inputs))


def test_messages_pass_along_any_number_of_edges(module_of):
    model = module_of(lambda _, x, edges: torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]))
    sizes = ({0: Dim("nodes", max=100)}, {1: Dim("edges", max=400)})
    program, left = exported(model, randn(30, 16), randint(30, (2, 90)), dynamic_shapes=sizes)
    assert "index_put" not in left
    for nodes, edges in ((2, 400), (100, 2), (57, 131)):
        inputs = randn(nodes, 16), randint(nodes, (2, edges))
        torch.testing.assert_close(program(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x.gather(2, index.reshape(1, 1, 2, 1).repeat(3, 8, 10, 12)),
        lambda x, index: x.index_add(2, index.repeat(10), x),
        lambda x, index: x[:, torch.tensor([1, 2]), index],
        lambda x, index: x[:2, 0].gather(1, index[:, None, None].expand(2, 1, 12))[0],
    ],
    ids=["gather", "index_add", "two indices", "rows"],
)
def test_an_index_outside_its_axis_is_an_error_as_in_pytorch(module_of, function):
    model = module_of(lambda _, x, index: function(x, index))
    program, _ = exported(model, x := randn(SIZES), torch.tensor([3, 19]))
    for index in (20, -21):
        with pytest.raises(etx.EtxError):
            program(x, torch.tensor([index, 0]))
