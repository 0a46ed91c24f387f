"""Choose how the input of some linears is scaled and rotated, by the error that rounding their weights then causes."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from etx.graph import shape
from etx_plugin_common.fitting import compensation
from etx_plugin_common.fitting.balance import normalized
from etx_plugin_common.fold_norms import moves_rows
from etx_plugin_common.simulation import caches, products
from etx_plugin_common.simulation.grids import Grid
from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.network import Network
from etx_plugin_common.simulation.rotation import rotate

aten = torch.ops.aten
_OF_INPUTS, _OF_WEIGHTS = 0.15, 0.35
# A channel that is small in the samples must not become an outlier on inputs where it is large.
_WIDEST_FACTOR, _MOST_GROWTH = 32, 4
# So many of a layer's inputs and outputs stand in for all.
_JUDGED_INPUTS, _JUDGED_OUTPUTS = 1024, 256
_DAMPING = 0.05
# A rotation must cut the error by a fifth of the share that it adds to the arithmetic. It adds far less than that to a
# step's time, which goes into reading the weights.
_WORTH_OF_TIME = 0.2


def balancing_factors(weights: Sequence[torch.Tensor], energies: torch.Tensor) -> torch.Tensor:
    """Return factors for the inputs that even out the columns of ``weights``, and the inputs' ``energies`` a little."""
    columns = sum(weight.square().sum(0) for weight in weights)
    return normalized(columns**_OF_WEIGHTS * energies**-_OF_INPUTS, _WIDEST_FACTOR).clamp_max(_MOST_GROWTH)


def best_block(weights: Sequence[torch.Tensor], grid: Grid, x: torch.Tensor | None, costs: Mapping[int, float]) -> int:
    """Return the block that gains most for its cost.

    ``x`` has rows of the input, if there are samples. ``costs`` gives, for each block to try, the time that its
    rotation adds as a share of the layers' own.
    """
    common = math.lcm(*costs)
    width = min(weights[0].shape[1], max(_JUDGED_INPUTS // common, 1) * common)
    weight = torch.cat([item[:: math.ceil(len(item) * len(weights) / _JUDGED_OUTPUTS), :width] for item in weights])
    moments = None if x is None else products.gram(x[:, :width].T.contiguous())

    def score(block: int) -> float:
        columns = rotate(weight, block).T.contiguous()
        gains = torch.ones(width) if moments is None else _gains(rotate(rotate(moments, block).T, block))
        steps = compensation.search_scales(columns, gains, Grid(grid.low, grid.high, width), width)
        errors = gains @ ((columns / steps).round().clamp(grid.low, grid.high) * steps - columns).square()
        error = float(errors.sum()) + (0 if x is None else _of_inputs(rotate(x[:, :width], block), weight))
        return error * (1 + costs[block]) ** _WORTH_OF_TIME

    return min(costs, key=score)


def _of_inputs(x: torch.Tensor, weight: torch.Tensor) -> float:
    """Return the squared error of the results if each row of ``x`` is rounded to 8 bits."""
    return float(((x.amax(1) - x.amin(1)) / 255).square().sum() / 12 * weight.square().sum())


def _gains(moments: torch.Tensor) -> torch.Tensor:
    """Return how much each column's rounding error counts, once the columns with smaller inputs have compensated it."""
    moments = moments + torch.eye(len(moments)) * _DAMPING * moments.diagonal().median()
    order = moments.diagonal().argsort(stable=True)
    lower, failed = torch.linalg.cholesky_ex(moments[order][:, order])
    return moments.diagonal() if failed else lower.diagonal().square()[order.argsort()]


def writer_of(network: Network, layer: Layer) -> tuple[Layer, int] | None:
    """Return the linear whose results reach ``layer`` only mixed along other axes, as attention mixes its values.

    That linear can give rotated results at no cost. The number is a width that the rotation's block must divide.
    """
    node: Any = layer.source
    width = shape(node)[-1]
    while node in network.sources and node not in network.outputs:
        readers = [user for user in network.users[node] if user.target is not aten.sym_size.int]
        if len(readers) != 1 or not isinstance(shape(node)[-1], int):
            return None
        width = math.gcd(width, shape(node)[-1])
        if writer := network.layers.get(node):
            return (writer, width) if writer.is_linear and writer.is_own else None
        if node.target in (aten.reshape.default, aten.clone.default) or moves_rows(node):
            node = node.args[0]
        elif node.target is aten.bmm.default and node.args[0] is not node.args[1]:
            node = node.args[1]
        elif node.target is operator.getitem and caches.is_update(update := node.args[0]):
            cache = update.kwargs["cache"]
            if network.users[cache] != [update] or cache not in network.state or network.initial_state[cache].any():
                return None
            node = update.kwargs["value"]
        else:
            return None
    return None
