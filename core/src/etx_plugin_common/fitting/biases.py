"""Let a layer's bias absorb the mean error of its results."""

from __future__ import annotations

from etx_plugin_common.fitting.statistics import Statistics
from etx_plugin_common.fitting.tolerance import Tolerance
from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.samples import Samples
from etx_plugin_common.simulation.stream import Stream

# These fractions of a correction are tried if the whole is too much for the probes. Half of a correction still removes
# three quarters of the error.
_SHARES = (0.5, 0.25)


def correct(layer: Layer, samples: Samples, exact: Stream, rounded: Stream) -> None:
    """Correct the layer's bias if that helps on the held-out samples. Both streams must have run up to the layer."""
    if layer.rounded is None or layer.bias is None:
        return
    seen, judged, weights = Statistics(), Statistics(), (layer.exact(), layer.weight())
    pairs = zip(*(samples.of(stream, layer.source, layer.axis) for stream in (exact, rounded)), strict=True)
    for (is_judged, x), (_, given) in pairs:
        error = layer.apply(x, weights[0], layer.origin.bias) - layer.apply(layer.given(given), weights[1], layer.bias)
        (judged if is_judged else seen).add(error, layer.axis)
    helps = seen.count and judged.count and (judged.mean - seen.mean).norm() < judged.mean.norm()
    wanted, uncorrected = layer.bias + seen.mean if helps else layer.bias, layer.origin.bias
    if wanted is not uncorrected:
        assert uncorrected is not None
        tolerance = Tolerance(layer, samples, exact, rounded)
        biases = (wanted, *(uncorrected.lerp(wanted, share) for share in _SHARES))
        layer.bias = next((bias for bias in biases if tolerance.admits(weights[1], bias)), uncorrected)
