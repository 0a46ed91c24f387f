"""``common/rotate``: rotate the input of each 4-bit linear by a block Hadamard matrix, and its weights by the inverse.

That spreads the outliers of both over their blocks. One scale for a whole row of weights is then about as accurate as
one for every 32 weights, and has much faster kernels. The channels are first rescaled, as ``common/smooth`` would.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.fx import Node

from etx_plugin_common.fitting import channels, compensation, rotations
from etx_plugin_common.fitting.channels import Channels
from etx_plugin_common.fitting.start import fitting_pass
from etx_plugin_common.simulation import rotation
from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.network import CannotFitError, Network
from etx_plugin_common.simulation.samples import Samples

_LARGEST_BLOCKS = (16, 32, 64)
_ROWS, _FEWEST_SAMPLES = 2048, 8


@fitting_pass
def run(network: Network) -> None:
    stages = [layers for layers in network.by_input() if _can_rotate(layers)]
    groups = {tuple(group.readers): group for group in channels.find(network) if group.can_scale}
    # The changes wait until the float model has run over the samples, since they would disturb that run.
    chosen = [
        (layers, *_choose(network, layers, groups.get(tuple(layers)), x))
        for layers, x in zip(stages, _inputs(network, stages), strict=True)
    ]
    for layers, factors, block in chosen:
        if factors is not None:
            groups[tuple(layers)].scale(network, factors)
        for layer in layers:
            layer.rotate(inputs=block)

    @functools.cache
    def stored(block: int) -> Node:
        return network.constants.add("rotation", rotation.matrix(block), is_weight=False)

    for layers, _, block in chosen:
        if block > 1:
            _rotate_input(network, layers, block, stored)


def _can_rotate(layers: Sequence[Layer]) -> bool:
    """A calibrated range would not suit the rotated input."""
    grids = [item.rounded.grid for item in layers if item.rounded and item.is_linear and item.is_own]
    return len(grids) == len(layers) and not layers[0].is_static and any(grid.bits < 8 for grid in grids)


def _inputs(network: Network, stages: Sequence[Sequence[Layer]]) -> Iterator[torch.Tensor | None]:
    """Yield weighted rows of each stage's input. Without samples it yields None, and the weights alone decide."""
    samples = None
    with contextlib.suppress(CannotFitError):
        samples = Samples(network, _ROWS, _FEWEST_SAMPLES) if stages else None
    stream = samples and samples.stream(True, 1)
    for done, (layer, *_) in enumerate(stages):
        network.context.progress("Choosing rotations", done, len(stages))
        if not (samples and stream):
            yield None
            continue
        stream.run(layer.node)
        parts = (x.reshape(-1, x.shape[-1]) for _, x in samples.of(stream, layer.source, -1))
        rows = torch.cat([x[:: len(x) * samples.count // _ROWS or 1] for x in parts])
        yield rows * compensation.row_weights(rows) if rows.isfinite().all() and rows.any() else None


def _choose(
    network: Network, layers: Sequence[Layer], group: Channels | None, x: torch.Tensor | None
) -> tuple[torch.Tensor | None, int]:
    """Return the factors of the layers' input channels, if those can be rescaled, and the block to rotate them in."""
    weights, factors = [layer.exact() for layer in layers], None
    if group:
        energies = torch.ones(weights[0].shape[1]) if x is None else x.square().sum(0)
        factors = rotations.balancing_factors(weights, energies)
        weights, x = [weight / factors for weight in weights], None if x is None else x * factors
    writer = _writer(network, layers)
    width = writer[1] if writer else weights[0].shape[1]
    cost = 0 if writer else getattr(network.context.options, "float_cost", 1) / sum(map(len, weights))
    blocks = [1, *(rotation.largest_block(width, most) for most in _LARGEST_BLOCKS)]
    costs = {block: cost * block * (block > 1) for block in blocks}
    assert layers[0].rounded is not None
    return factors, rotations.best_block(weights, layers[0].rounded.grid, x, costs)


def _writer(network: Network, layers: Sequence[Layer]) -> tuple[Layer, int] | None:
    found = rotations.writer_of(network, layers[0])
    return found if found and found[1] >= _LARGEST_BLOCKS[0] else None


def _rotate_input(network: Network, layers: Sequence[Layer], block: int, stored: Callable[[int], Node]) -> None:
    if writer := _writer(network, layers):
        writer[0].rotate(outputs=block)
    else:
        network.change_input(layers, lambda add, x: rotation.insert(add, x, stored(block)))
