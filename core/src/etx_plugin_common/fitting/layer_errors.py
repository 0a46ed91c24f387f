"""The error that the layers around a set of channels would make, were it changed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from etx_plugin_common.fitting.channels import Channels
from etx_plugin_common.fitting.evidence import Change, Evidence, Statistics
from etx_plugin_common.simulation.grids import Grid
from etx_plugin_common.simulation.layers import Layer, rescaled
from etx_plugin_common.simulation.ranges import Range

_JUDGED_OUTPUTS = 2048


def is_per_tensor(layer: Layer) -> bool:
    return layer.rounded is not None and layer.rounded.grid.group is None


def writers_noise(
    group: Channels,
    evidence: Evidence,
    energies: dict[Node, Statistics],
    change: Change,
    growths: dict[Range, float],
) -> torch.Tensor:
    """The mean square of each channel's error before the readers round it, as far as the factors bear on it."""
    factors = torch.ones_like(evidence.inputs.mean) if change.factors is None else change.factors
    noise = torch.zeros_like(factors)
    for layer in filter(is_per_tensor, group.writers):
        assert layer.rounded is not None
        weight = rescaled(layer.exact(), factors, None)
        wrong = layer.rounded.grid.nearest(weight).values() - weight
        noise += wrong.flatten(1).square().sum(1) * energies[layer.source].rms().square()
    read = {layer.rounding for layer in group.readers}
    for item in (item for item in group.static_ranges if item not in read):
        noise += ((item.scale or 0) * item.factor * growths.get(item, 1)) ** 2 / 12
    return noise / factors.square()


class Judge:
    """One reader's error, as a share of its result's variance. Of a very wide layer, some outputs stand for all."""

    def __init__(self, layer: Layer, inputs: list[torch.Tensor]) -> None:
        self._layer, self._inputs = layer, [torch.cat(inputs)] if layer.is_linear else inputs
        weight = layer.exact()
        self._weight = weight[:: math.ceil(len(weight) / _JUDGED_OUTPUTS)] if layer.is_linear else weight
        # A grouped layer makes small outputs of small channels, and they may matter as much as any.
        self._worth = 1 / _sizes(layer, inputs, weight) if layer.groups > 1 else None
        weighed = rescaled(self._weight, self._worth, None)
        self._results = [layer.apply(x, weighed) for x in self._inputs]
        self._places = sum(y.numel() // len(self._weight) for y in self._results)
        self._gains = layer.input_gains(weighed)
        found = Statistics()
        for y in self._results:
            # Most of the variance of logits is common to a row, and means nothing.
            found.add(y - y.mean(-1, keepdim=True) if layer.lookups else y, layer.axis)
        is_varied = found.count > 1
        self._size = float(found.rms(is_varied).square().sum()) * self._places if found.count else 0.0

    def error(self, change: Change, growths: dict[Range, float], noise: torch.Tensor) -> float:
        layer, factors, shift = self._layer, change.factors, change.shift
        weight = rescaled(self._weight, None, None if factors is None else 1 / factors)
        total = float(self._gains @ noise) * self._places
        if layer.lookups:  # A table has 8 bits, and its lookups suffer from the factors too.
            weight = Grid(-127, 127, weight.shape[1]).nearest(weight).values()
            wrong = rescaled(weight, None, factors) - self._weight
            total += self._size * float(wrong.square().sum() / self._weight.square().sum())
        elif layer.rounded:
            weight = layer.rounded.grid.nearest(weight).values()
        weight = rescaled(weight, self._worth, None)
        for x, y in zip(self._inputs, self._results, strict=True):
            x = x if shift is None else x + shift
            x = x if factors is None else x * factors.reshape(-1, *[1] * (-1 - layer.axis))
            x = layer.rounding.round(x, growths.get(layer.rounding, 1)) if layer.rounding else x
            bias = None if shift is None else -(self._weight @ shift)
            total += float((layer.apply(x, weight, bias) - y).square().sum())
        return total / self._size if self._size else 0.0


def _sizes(layer: Layer, inputs: Sequence[torch.Tensor], weight: torch.Tensor) -> torch.Tensor:
    found = Statistics()
    for x in inputs:
        found.add(layer.apply(x, weight), layer.axis)
    sizes = found.rms(found.count > 1)
    return torch.where(sizes > sizes.max() / 1000, sizes, sizes.max().clamp_min(1e-30))
