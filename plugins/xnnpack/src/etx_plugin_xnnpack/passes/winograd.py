"""``xnnpack/winograd``: a 3x3 convolution with half the multiplications, by Winograd's method along the rows.

F(4, 3) makes four rows of the result from six products in place of twelve, and F(2, 3) two from four in place of
six (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015). Depthwise convolutions mix the
input's rows, each product is a 1x3 convolution, and sums of the products are the result's rows.

The weights grow, to twice or to four thirds, so the layers with the most pixels go first, within a budget.

Mixing rows spreads the rounding of a huge value to the others in its tile, which do not read it. An input may hold
one, as a mark for "no data", so a layer is left alone if such a value can reach it and those others can be seen.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Constants,
    Editor,
    arguments,
    layer_weights,
    make_pass,
    shape,
)
from etx_plugin_xnnpack import costs, outliers, taps, unfolding
from etx_plugin_xnnpack.options import HalfOptions

aten = torch.ops.aten
# With fewer channels or rows than these, the table of costs does not hold.
_FEWEST_CHANNELS, _FEWEST_ROWS = 32, 8
# Below this many rows, F(4, 3) wastes so much of its last tile that it is not worth its larger weights.
_FEWEST_FOR_FOUR = 16
# The program may grow by this share of its constants, or by this many bytes.
_GROWTH, _GROWTH_BYTES = 0.125, 1 << 20


def _two_rows(add: Builder, products: list[Node], times: Callable[[Node, int], Node]) -> list[Node]:
    a, b, c, d = products
    plus, minus = aten.add.Tensor, aten.sub.Tensor
    return [add(plus, add(plus, a, b), c), add(plus, add(minus, b, c), d)]


def _four_rows(add: Builder, products: list[Node], times: Callable[[Node, int], Node]) -> list[Node]:
    a, b, c, d, e, f = products
    plus, minus = aten.add.Tensor, aten.sub.Tensor
    even, odd, far_even, far_odd = add(plus, b, c), add(minus, b, c), add(plus, d, e), add(minus, d, e)
    return [
        add(plus, add(plus, a, even), far_even),
        add(plus, odd, times(far_odd, 2)),
        add(plus, even, times(far_even, 4)),
        add(plus, add(plus, odd, times(far_odd, 8)), f),
    ]


@dataclass(frozen=True)
class _Method:
    """For each product, how the input's rows and the kernel's rows are mixed. ``combine`` takes ``sums`` operators."""

    rows: int
    sums: int
    inputs: list[list[int]]
    kernels: list[list[float]]
    combine: Callable[[Builder, list[Node], Callable[[Node, int], Node]], list[Node]]


_TWO = _Method(
    2,
    4,
    [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]],
    [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    _two_rows,
)
_FOUR = _Method(
    4,
    13,
    [
        *([4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0]),
        *([0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]),
    ],
    [
        *([1 / 4, 0, 0], [-1 / 6, -1 / 6, -1 / 6], [-1 / 6, 1 / 6, -1 / 6]),
        *([1 / 24, 1 / 12, 1 / 6], [1 / 24, -1 / 12, 1 / 6], [0.0, 0.0, 1.0]),
    ],
    _four_rows,
)


@make_pass
def run(editor: Editor) -> None:
    graph, constants = editor.graph, editor.constants
    found, exposed = [], outliers.unbounded(graph, constants) & outliers.seen_in_place(graph)
    for node in graph.find_nodes(op="call_function", target=aten.conv2d.default):
        if _fits(node, constants) and node in exposed:
            editor.decline(node, "one huge input value would spoil the rows beside it; clamp the input to allow it")
        elif _fits(node, constants) and editor.may_change(node):
            found.append(node)
    budget = max(_GROWTH * sum(value.nbytes for node, value in constants.items() if node.users), _GROWTH_BYTES)
    for node in sorted(found, key=lambda node: -math.prod(shape(node)[2:])):
        weight, options = constants[arguments(node)["weight"]], editor.context.options
        # F(4, 3) would cost float16 a digit.
        methods = (
            [_FOUR, _TWO] if shape(node)[2] >= _FEWEST_FOR_FOUR and not isinstance(options, HalfOptions) else [_TWO]
        )
        methods = [method for method in methods if costs.pays(options, functools.partial(_cost_share, node, method))]
        for method in methods:
            if (growth := weight.nbytes * (len(method.inputs) / 3 - 1)) <= budget:
                budget -= growth
                editor.replace(node, _convolution(node, method, constants))
                break
        else:
            too_large = "its larger weights would make the program grow too much"
            editor.decline(
                node, too_large if methods else "mixing its rows would cost this processor more than it saves"
            )


def _cost_share(node: Node, method: _Method, cost: costs.Costs) -> float:
    (filters, channels, *_), (height, width) = shape(arguments(node)["weight"]), shape(node)[2:]
    extra = -height % method.rows
    tiles = (height + extra) // method.rows * width
    mixed_taps = next(size for size in taps.KERNELS if size >= len(method.inputs) + extra)
    product = cost.layer(tiles, channels, filters, 3) + cost.operator(tiles * channels * mixed_taps, cost.depthwise)
    sums = method.sums * cost.operator(tiles * filters, cost.pointwise)
    # The rows are joined, reshaped and cut, and an activation is no longer fused with the layer.
    rest = (
        cost.operator(tiles * method.rows * filters, each)
        for each in (*[cost.copy] * (2 + bool(extra)), cost.pointwise)
    )
    return (len(method.inputs) * product + sums + sum(rest)) / cost.layer(height * width, channels, filters, 9)


def _fits(node: Node, constants: Constants) -> bool:
    given, found = arguments(node), layer_weights(node, constants)
    return (
        found is not None
        and found[0].shape[2:] == (3, 3)
        and min(found[0].shape[:2]) >= _FEWEST_CHANNELS
        and (unfolding.pair(given["stride"]), unfolding.pair(given["dilation"]), given["groups"]) == ([1, 1], [1, 1], 1)
        and len(shape(node)) == 4
        and all(isinstance(size, int) for size in shape(node)[1:])
        and shape(node)[2] >= _FEWEST_ROWS
    )


def _convolution(node: Node, method: _Method, constants: Constants) -> Node:
    add, given = Builder(node), arguments(node)
    weight, (above, beside) = constants[given["weight"]].double(), unfolding.pair(given["padding"])
    channels, (_, filters, height, width) = weight.shape[1], shape(node)
    # Rows that fill the last tile. Padding is symmetric, so as many zeros lead the kernel.
    extra = -height % method.rows
    products = []
    for index, (inputs, kernel) in enumerate(zip(method.inputs, method.kernels, strict=True)):
        mix = torch.tensor([0] * extra + inputs, dtype=torch.float32).expand(channels, 1, -1)[..., None]
        settings = ([method.rows, 1], [above + extra, 0], [1, 1], channels)
        mixed = add(aten.conv2d.default, given["input"], constants.add("rows", mix), None, *settings)
        mixed_weight = torch.einsum("r,oirc->oic", weight.new_tensor(kernel), weight)[:, :, None].float()
        bias = given["bias"] if index == 1 else None  # Every row of the result has this product once.
        part = constants.add(given["weight"].name, mixed_weight)
        products.append(add(aten.conv2d.default, mixed, part, bias, [1, 1], [0, beside]))

    def times(x: Node, factor: int) -> Node:
        return add(aten.mul.Tensor, x, constants.add("factor", torch.full((1, 1, 1, 1), float(factor))))

    # In XNNPACK's layout, the rows of a tile side by side are the same bytes as one below the other.
    tiles = add(aten.permute.default, add(aten.cat.default, method.combine(add, products, times), 3), [0, 2, 3, 1])
    result = add.reshape(tiles, [(tiles, 0), height + extra, width, filters])
    result = add(aten.permute.default, result, [0, 3, 1, 2])
    return add(aten.slice.Tensor, result, 2, 0, height) if extra else result
