"""In a 4-bit recipe, give 8 bits to the layers whose rounding harms the outputs most per extra byte."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from etx.graph import module_name
from etx_plugin_common.simulation import gradients
from etx_plugin_common.simulation.grids import Grid
from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.network import CannotFitError, Network
from etx_plugin_common.simulation.samples import Samples

_ROWS, _MOST_SAMPLES = 2048, 64


def promote(network: Network, layers: Sequence[Layer], samples: Samples) -> None:
    """Give some layers 8 bits, within the recipe's option ``int8_budget``.

    That option says that the backend can mix both widths, and by what fraction the weights may grow.
    """
    narrow = [layer for layer in layers if layer.is_linear and layer.rounded and layer.rounded.grid.bits < 8]
    room = getattr(network.context.options, "int8_budget", 0) * sum(_bytes(layer, _grid(layer)) for layer in narrow)
    costs = {layer: _bytes(layer, int8_grid(layer)) - _bytes(layer, _grid(layer)) for layer in narrow}
    harms = _harms(network, [layer for layer in narrow if costs[layer] <= room], samples)
    chosen = []
    for layer in sorted(harms, key=lambda layer: -harms[layer] / max(costs[layer], 1)):
        if harms[layer] > 0 and costs[layer] <= room:
            room -= costs[layer]
            layer.rounded = int8_grid(layer).nearest(layer.exact()).packed()
            chosen.append(module_name(layer.node))
    if chosen:
        more = f" and {len(chosen) - 3} more" if len(chosen) > 3 else ""
        network.context.note(f"These layers lose most in 4 bits, and have 8: {', '.join(chosen[:3])}{more}.")


def _grid(layer: Layer) -> Grid:
    assert layer.rounded is not None
    return layer.rounded.grid


def int8_grid(layer: Layer) -> Grid:
    assert layer.base is not None
    return Grid(-127, 127, layer.base.shape[1])


def _bytes(layer: Layer, grid: Grid) -> float:
    assert layer.base is not None
    return layer.base.numel() * (grid.bits / 8 + (2 / grid.group if grid.group else 0))


def _harms(network: Network, layers: Sequence[Layer], samples: Samples) -> dict[Layer, float]:
    """Return, for each layer, the error that rounding its weights is expected to cause in the model's outputs."""
    harms = dict.fromkeys(layers, 0.0)

    def add(layer: Layer, x: torch.Tensor, gradient: torch.Tensor) -> None:
        assert layer.rounded is not None
        steps = layer.rounded.scales[..., 0].square().expand(gradient.shape[-1], -1)
        energies = x.reshape(-1, steps.shape[1], x.shape[-1] // steps.shape[1]).square().sum(-1)
        harms[layer] += float((gradient.reshape(len(energies), -1).square() @ steps * energies).nansum())

    try:
        gradients.backpropagate(network, samples, samples.first(_ROWS)[:_MOST_SAMPLES] if layers else (), layers, add)
    except CannotFitError as reason:
        network.editor.decline(network.editor.graph.output_node(), f"no layer was given 8 bits, because {reason}")
        return {}
    return harms
