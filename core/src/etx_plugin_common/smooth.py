"""``common/smooth``: move the outliers and the means of a linear's input channels into its weights and its bias.

A few channels of a transformer are far larger than the rest. They use up the quantization levels of the input, and
multiply the rounding error of their weights.
"""

from __future__ import annotations

from collections.abc import Iterator

from etx_plugin_common.fitting import channels
from etx_plugin_common.fitting.balance import balance, normalized
from etx_plugin_common.fitting.channels import Channels
from etx_plugin_common.fitting.start import fitting_pass
from etx_plugin_common.fitting.statistics import ActivationStatistics, Change
from etx_plugin_common.simulation.held_out_scorer import HeldOutScorer
from etx_plugin_common.simulation.network import Network
from etx_plugin_common.simulation.samples import Samples

_POWERS = (0.15, 0.3, 0.5)
_WIDEST_FACTOR, _LEAST_SHARE = 32, 0.05
# A channel that is small in the samples must not become an outlier on inputs where it is large.
_MOST_GROWTH = 4
_ROWS, _FEWEST_SAMPLES = 2048, 12


@fitting_pass
def run(network: Network) -> None:
    groups = [group for group in channels.find(network) if all(layer.is_linear for layer in group.readers)]
    if groups := [group for group in groups if group.can_scale or group.can_shift]:
        samples = Samples(network, _ROWS, _FEWEST_SAMPLES)
        with HeldOutScorer(network, samples, samples.judged).only_if_better("smoothing"):
            balance(network, groups, samples, _candidates, _LEAST_SHARE, "Smoothing")


def _candidates(group: Channels, statistics: ActivationStatistics) -> Iterator[Change]:
    weights = sum(layer.input_gains(layer.exact()) for layer in group.readers) ** 0.5
    for centred in (False, True) if group.can_shift else (False,):
        shift = -statistics.inputs.mean if centred else None
        if centred:
            yield Change(None, shift)
        for power in _POWERS if group.can_scale else ():
            for sizes in (statistics.inputs.rms(centred), statistics.inputs.rms(centred) / weights):
                yield Change(normalized(sizes**-power, _WIDEST_FACTOR).clamp_max(_MOST_GROWTH), shift)
