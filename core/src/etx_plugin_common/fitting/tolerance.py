"""Limit how much worse than plain rounding a fitted layer may be on the probes."""

from __future__ import annotations

import torch

from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.samples import Samples
from etx_plugin_common.simulation.stream import Stream

_TIMES_WORSE = 3
# Plain rounding may be exact, as on zeros. An error 45 dB below the result is no more than 8 bits cause elsewhere.
_NEGLIGIBLE = 10**-4.5


def allowed(of_rounding: float, result: float = 0.0) -> float:
    """Return the largest squared error to accept, given that of plain rounding and the energy of the exact result."""
    return _TIMES_WORSE * of_rounding + _NEGLIGIBLE * result


def energy(x: torch.Tensor) -> float:
    return float(x.double().square().sum())


class Tolerance:
    """The error limits on the probes for one layer. Both streams must have run up to the layer.

    ``inputs`` holds two tensors for each probe: the input of the quantized layer, and that of the float layer.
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
            # Only the layer's own part of the error may grow, or the allowance would multiply from layer to layer.
            self._limits.append((result, total - own + allowed(own, energy(result))))

    def admits(self, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
        """Tell whether this weight and bias stay within the limit on every probe."""
        pairs = zip(self.inputs, self._limits, strict=True)
        return all(energy(self._layer.apply(x, weight, bias) - result) <= limit for (x, _), (result, limit) in pairs)
