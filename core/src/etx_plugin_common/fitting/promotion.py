"""In a 4-bit recipe, give 8 bits to the layers whose rounding harms the outputs most per extra byte."""

from __future__ import annotations

from collections.abc import Sequence

from etx.graph import module_name
from etx_plugin_common.simulation.grids import Grid
from etx_plugin_common.simulation.held_out_scorer import HeldOutScorer
from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.network import Network
from etx_plugin_common.simulation.samples import Samples

_ROWS = 256


def promote(network: Network, layers: Sequence[Layer], samples: Samples) -> None:
    """Give some layers 8 bits, within the recipe's option ``int8_budget``.

    That option says that the backend can mix both widths, and by what fraction the weights may grow.
    """
    narrow = [layer for layer in layers if layer.is_linear and layer.rounded and layer.rounded.grid.bits < 8]
    room = getattr(network.context.options, "int8_budget", 0) * sum(_bytes(layer, _grid(layer)) for layer in narrow)
    costs = {layer: _bytes(layer, _int8_grid(layer)) - _bytes(layer, _grid(layer)) for layer in narrow}
    harms = _harms(network, [layer for layer in narrow if costs[layer] <= room], samples)
    chosen = []
    for layer in sorted(harms, key=lambda layer: -harms[layer] / max(costs[layer], 1)):
        if harms[layer] > 0 and costs[layer] <= room:
            room -= costs[layer]
            layer.rounded = _int8_grid(layer).nearest(layer.exact()).packed()
            chosen.append(module_name(layer.node))
    if chosen:
        more = f" and {len(chosen) - 3} more" if len(chosen) > 3 else ""
        network.context.note(f"These layers lose most in 4 bits, and have 8: {', '.join(chosen[:3])}{more}.")


def _grid(layer: Layer) -> Grid:
    assert layer.rounded is not None
    return layer.rounded.grid


def _int8_grid(layer: Layer) -> Grid:
    assert layer.base is not None
    return Grid(-127, 127, layer.base.shape[1])


def _bytes(layer: Layer, grid: Grid) -> float:
    assert layer.base is not None
    return layer.base.numel() * (grid.bits / 8 + (2 / grid.group if grid.group else 0))


def _harms(network: Network, layers: Sequence[Layer], samples: Samples) -> dict[Layer, float]:
    """Return, for each layer, the error of the model's outputs when only that layer is rounded."""
    if not layers:
        return {}
    scorer = HeldOutScorer(network, samples, samples.first(_ROWS))
    stream, harms = scorer.stream(exact=True), {}
    for done, layer in enumerate(layers):
        network.context.progress("Choosing layers for 8 bits", done, len(layers))
        stream.run(layer.node)
        trial = stream.fork()
        trial.weights[layer.node] = layer.weight()
        harms[layer] = scorer.error(trial)
    return harms
