"""How much worse than plain rounding a fitted layer may be on the probes."""

from __future__ import annotations

import torch

from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.samples import Samples
from etx_plugin_common.simulation.stream import Stream

_TIMES_WORSE = 3
# Rounding may be exact, as on zeros. An error 45 dB under the result is no more than 8 bits make elsewhere.
_NEGLIGIBLE = 10**-4.5


def allowed(of_rounding: float, result: float = 0.0) -> float:
    """The largest squared error, from that of rounding and the square of the exact result."""
    return _TIMES_WORSE * of_rounding + _NEGLIGIBLE * result


def energy(x: torch.Tensor) -> float:
    return float(x.double().square().sum())


class Tolerance:
    """For one layer's weights and bias. Both streams have been run up to the layer.

    ``inputs`` has each probe as the layer is given it, and as the float model's is.
    """

    def __init__(self, layer: Layer, samples: Samples, exact: Stream, rounded: Stream) -> None:
        pairs = zip(*(samples.probed(stream, layer.source, layer.axis) for stream in (rounded, exact)), strict=True)
        self.inputs = [(layer.given(given), x) for given, x in pairs if given.isfinite().all() and x.isfinite().all()]
        self._layer, self._limits = layer, list[tuple[torch.Tensor, float]]()
        if not self.inputs:
            return
        assert layer.rounded is not None
        weight, bias = layer.exact(), layer.origin.bias
        plain = layer.rounded.grid.nearest(weight).values()
        for given, x in self.inputs:
            result = layer.apply(x, weight, bias)
            own, total = (energy(layer.apply(item, plain, bias) - result) for item in (layer.given(x), given))
            # Only the layer's own share may grow, or the allowance would multiply from layer to layer.
            self._limits.append((result, total - own + allowed(own, energy(result))))

    def admits(self, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
        pairs = zip(self.inputs, self._limits, strict=True)
        return all(energy(self._layer.apply(x, weight, bias) - result) <= limit for (x, _), (result, limit) in pairs)
