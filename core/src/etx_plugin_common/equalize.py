"""``common/equalize``: reduce the error of layers with static activation ranges, as in a mobile convolutional network.

First, channels that share a range or a weight scale are rescaled to similar magnitudes across layers (Nagel and others,
2019). Then each range is chosen by its error. Finally each bias absorbs the mean of the remaining error, layer by
layer.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from etx_plugin_common.fitting import biases, channels, clipping
from etx_plugin_common.fitting.balance import balance, normalized
from etx_plugin_common.fitting.channels import Channels
from etx_plugin_common.fitting.start import fitting_pass
from etx_plugin_common.fitting.statistics import ActivationStatistics, Change
from etx_plugin_common.simulation.held_out_scorer import HeldOutScorer
from etx_plugin_common.simulation.network import Network
from etx_plugin_common.simulation.samples import Samples

_POWERS = (0.25, 0.5, 0.75)
_WIDEST_FACTOR = 16
_COSTS_OF_CLIPPING = (64, 1)
# Narrower ranges clip more of the inputs that calibration did not see, so a change must gain a lot: this fraction of a
# layer's error, and this many decibels at the outputs.
_LEAST_SHARE, _LEAST_GAIN_DB = 0.5, 1.0
_ROWS, _FEWEST_SAMPLES = 4096, 48


@fitting_pass
def run(network: Network) -> None:
    if not any(layer.is_static for layer in network.layers.values()):
        return
    samples = Samples(network, _ROWS, _FEWEST_SAMPLES)
    groups = [group for group in channels.find(network) if group.can_scale]
    scorer = HeldOutScorer(network, samples, samples.judged)
    with scorer.only_if_better("equalizing", _LEAST_GAIN_DB):
        balance(network, groups, samples, _candidates, _LEAST_SHARE, "Equalizing")
    histograms = clipping.histograms(network, samples)
    calibrated = {item: item.factor for item in histograms}
    for cost in _COSTS_OF_CLIPPING:
        with scorer.only_if_better("another choice of ranges", _LEAST_GAIN_DB):
            for item, counts in histograms.items():
                item.factor = calibrated[item] * clipping.best_factor(item, counts, cost)
    with scorer.only_if_better("correcting the biases"):
        _correct_biases(network, samples)


def _candidates(group: Channels, statistics: ActivationStatistics) -> Iterator[Change]:
    gains = sum(layer.input_gains(layer.exact()) / layer.exact().square().sum() for layer in group.readers)
    sizes = [torch.maximum(statistics.inputs.most, -statistics.inputs.least)]
    sizes.append(sizes[0] / gains**0.5)
    if group.writers:
        sizes.append(
            torch.stack([layer.exact().flatten(1).abs().amax(1) for layer in group.writers]).amax(0) / gains**0.5
        )
    for size in sizes:
        for power in _POWERS:
            yield Change(normalized(size**-power, _WIDEST_FACTOR))


def _correct_biases(network: Network, samples: Samples) -> None:
    exact, rounded = samples.stream(True), samples.stream(False)
    layers = [layer for layer in network.layers.values() if layer.rounded and layer.bias is not None]
    for done, layer in enumerate(layers):
        network.context.progress("Correcting biases", done, len(layers))
        for stream in (exact, rounded):
            stream.run(layer.node)
        biases.correct(layer, samples, exact, rounded)
