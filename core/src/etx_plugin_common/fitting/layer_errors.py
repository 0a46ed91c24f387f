"""Estimate the error that the layers around a set of channels would make after a change of those channels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from etx_plugin_common.fitting import tolerance
from etx_plugin_common.fitting.channels import Channels
from etx_plugin_common.fitting.statistics import ActivationStatistics, Change, Statistics
from etx_plugin_common.simulation.grids import Grid
from etx_plugin_common.simulation.layers import Layer, rescale_weight
from etx_plugin_common.simulation.ranges import Range

_JUDGED_OUTPUTS = 2048


@dataclass(frozen=True)
class Trial:
    """A candidate change, with the growth of each static range and the result of ``writers_noise`` for it."""

    change: Change
    growths: dict[Range, float]
    noise: torch.Tensor


def is_per_tensor(layer: Layer) -> bool:
    return layer.rounded is not None and layer.rounded.grid.group is None


def writers_noise(
    group: Channels,
    statistics: ActivationStatistics,
    energies: dict[Node, Statistics],
    change: Change,
    growths: dict[Range, float],
) -> torch.Tensor:
    """Return the mean square error of each channel before the readers round it, as far as the factors affect it."""
    factors = torch.ones_like(statistics.inputs.mean) if change.factors is None else change.factors
    noise = torch.zeros_like(factors)
    for layer in filter(is_per_tensor, group.writers):
        assert layer.rounded is not None
        weight = rescale_weight(layer.exact(), factors, None)
        wrong = layer.rounded.grid.nearest(weight).values() - weight
        noise += wrong.flatten(1).square().sum(1) * energies[layer.source].rms().square()
    read = {layer.rounding for layer in group.readers}
    for item in (item for item in group.static_ranges if item not in read):
        noise += ((item.scale or 0) * item.factor * growths.get(item, 1)) ** 2 / 12
    return noise / factors.square()


class ErrorEstimator:
    """An estimator of one reading layer's error, as a fraction of the variance of its result.

    In a very wide layer, a subset of the outputs stands in for all.
    """

    def __init__(self, layer: Layer, inputs: list[torch.Tensor], probes: list[torch.Tensor]) -> None:
        self._layer, self._inputs = layer, [torch.cat(inputs)] if layer.is_linear else inputs
        weight, self._probes = layer.exact(), probes
        self._outputs = slice(None, None, math.ceil(len(weight) / _JUDGED_OUTPUTS) if layer.is_linear else 1)
        self._weight = weight[self._outputs]
        # A grouped layer turns small channels into small outputs, which may matter as much as any others.
        self._output_weights = 1 / _sizes(layer, inputs, weight) if layer.groups > 1 else None
        weighed = rescale_weight(self._weight, self._output_weights, None)
        self._results = [layer.apply(x, weighed) for x in self._inputs]
        self._positions = sum(y.numel() // len(self._weight) for y in self._results)
        self._gains = layer.input_gains(weighed)
        found = Statistics()
        for y in self._results:
            # Most of the variance of logits is an offset of the whole row, which has no effect.
            found.add(y - y.mean(-1, keepdim=True) if layer.lookups else y, layer.axis)
        is_varied = found.count > 1
        self._size = float(found.rms(is_varied).square().sum()) * self._positions if found.count else 0.0

    def error(self, trial: Trial) -> float:
        return sum(self._errors(trial, self._inputs, self._results)) / self._size if self._size else 0.0

    def admits(self, trial: Trial, unchanged: Trial) -> bool:
        """Tell whether the trial is not much worse than ``unchanged`` on any probe."""
        layer = self._layer
        if not self._probes:
            return True
        weight, bias = rescale_weight(self._weight, self._output_weights, None), layer.origin.bias
        bias = None if bias is None else rescale_weight(bias[self._outputs], self._output_weights, None)
        results = [layer.apply(x, weight) for x in self._probes]
        sizes = (tolerance.energy(layer.apply(x, weight, bias)) for x in self._probes)
        new, old = (self._errors(item, self._probes, results) for item in (trial, unchanged))
        return all(error <= limit for error, limit in zip(new, map(tolerance.allowed, old, sizes), strict=True))

    def _errors(self, trial: Trial, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> Iterator[float]:
        layer, factors, shift = self._layer, trial.change.factors, trial.change.shift
        weight = rescale_weight(self._weight, None, None if factors is None else 1 / factors)
        at_each_place = float(self._gains @ trial.noise)
        if layer.lookups:  # An embedding table has 8 bits, and the factors also affect its lookups.
            weight = Grid(-127, 127, weight.shape[1]).nearest(weight).values()
            wrong = rescale_weight(weight, None, factors) - self._weight
            at_each_place += (
                self._size / max(self._positions, 1) * float(wrong.square().sum() / self._weight.square().sum())
            )
        elif layer.rounded:
            weight = layer.rounded.grid.nearest(weight).values()
        weight = rescale_weight(weight, self._output_weights, None)
        for x, y in zip(inputs, results, strict=True):
            x = x if shift is None else x + shift
            x = x if factors is None else x * factors.reshape(-1, *[1] * (-1 - layer.axis))
            x = layer.rounding.round(x, trial.growths.get(layer.rounding, 1)) if layer.rounding else x
            bias = None if shift is None else -(self._weight @ shift)
            yield at_each_place * (y.numel() // len(weight)) + float((layer.apply(x, weight, bias) - y).square().sum())


def _sizes(layer: Layer, inputs: Sequence[torch.Tensor], weight: torch.Tensor) -> torch.Tensor:
    found = Statistics()
    for x in inputs:
        found.add(layer.apply(x, weight), layer.axis)
    sizes = found.rms(found.count > 1)
    return torch.where(sizes > sizes.max() / 1000, sizes, sizes.max().clamp_min(1e-30))
