"""Choose each static range by its error, trading smaller steps for all values against clipping a few."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from etx.graph import arguments, packet_name
from etx_plugin_common.fitting import tolerance
from etx_plugin_common.simulation.network import Network
from etx_plugin_common.simulation.ranges import Range
from etx_plugin_common.simulation.samples import Samples

_WIDEST = 2.0
_FACTORS = _WIDEST ** torch.linspace(-1, 1, 17, dtype=torch.float64)
_BINS = 1024
# A change must reduce the error by this fraction.
_LEAST_GAIN = 0.1


def histograms(network: Network, samples: Samples) -> dict[Range, torch.Tensor]:
    """Return, for each adjustable range, histograms of the values as fractions of the range's end.

    They reach up to the widest range that may be chosen. The first row is for the samples, and each probe has a row of
    its own.
    """
    shape = (1 + len(samples.probes), _BINS)
    found = {item: torch.zeros(shape, dtype=torch.float64) for item in network.ranges.values() if item.is_adjustable}

    def watch(node: Node, number: int, value: Any) -> None:
        item = network.ranges.get(node)
        if item is not None and item in found:
            (low, high), x = item.ends, samples.unpadded(number, value).clamp(*_clamp_after(network, node))
            reach = torch.maximum(x / (high or math.inf), x / (low or -math.inf)).clamp_max_(_WIDEST)
            row = max(number - samples.count + 1, 0)
            found[item][row] += torch.histc(reach, _BINS, 1e-30, _WIDEST)  # Zero is always exact.

    if found:
        samples.stream(True, watch=watch, numbers=[*samples.fitted, *samples.probes]).run()
    return found


def best_factor(item: Range, counts: torch.Tensor, cost_of_clipping: float) -> float:
    """Return the factor for the range that minimizes the error, or 1 if no factor gains enough.

    Rounding errors cancel when later layers sum them, and clipping errors do not. ``cost_of_clipping`` therefore
    weights the latter more.
    """
    reach = (torch.arange(_BINS) + 0.5) * (_WIDEST / _BINS)
    step = _FACTORS / max(item.high - item.zero, item.zero - item.low)
    rounding = counts.sum(1, keepdim=True) * step**2 / 12
    clipped = counts @ (reach[:, None] - _FACTORS).clamp_min(0) ** 2
    errors, unchanged = rounding[0] + cost_of_clipping * clipped[0], len(_FACTORS) // 2
    for probed in rounding[1:] + clipped[1:]:
        errors[probed > tolerance.allowed(float(probed[unchanged]))] = math.inf
    best = errors.argmin()
    return float(_FACTORS[best]) if errors[best] < errors[unchanged] * (1 - _LEAST_GAIN) else 1.0


def _clamp_after(network: Network, node: Node) -> tuple[float, float]:
    """Return the bounds of the clamp that follows the node. Values that it cuts off may as well saturate."""
    if len(users := network.users[node]) == 1:
        name, given = packet_name(users[0]), arguments(users[0])
        if name in ("relu", "relu6"):
            return 0.0, 6.0 if name == "relu6" else math.inf
        if name == "hardtanh":
            return given["min_val"], given["max_val"]
    return -math.inf, math.inf
