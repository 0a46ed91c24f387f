"""Choose factors and shifts for sets of channels, by the error that their readers then make on samples set aside."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from etx_plugin_common.fitting.channels import Channels
from etx_plugin_common.simulation.grids import Grid
from etx_plugin_common.simulation.layers import Layer, rescaled
from etx_plugin_common.simulation.network import Network
from etx_plugin_common.simulation.ranges import Range
from etx_plugin_common.simulation.samples import Samples

# A change must take off this share of the error.
_LEAST_GAIN = 0.05
_JUDGED_ROWS, _JUDGED_VALUES, _JUDGED_OUTPUTS = 512, 2**20, 2048


@dataclass
class Statistics:
    """Of each channel of a tensor."""

    count: int = 0
    total: Any = 0.0
    squares: Any = 0.0
    least: torch.Tensor = field(default_factory=lambda: torch.tensor(math.inf))
    most: torch.Tensor = field(default_factory=lambda: torch.tensor(-math.inf))

    def add(self, x: torch.Tensor, axis: int) -> None:
        if x.numel():
            rows = x.movedim(axis, -1).reshape(-1, x.shape[axis])
            self.count += len(rows)
            self.total, self.squares = self.total + rows.sum(0).double(), self.squares + rows.square().sum(0).double()
            self.least, self.most = torch.minimum(self.least, rows.amin(0)), torch.maximum(self.most, rows.amax(0))

    @property
    def mean(self) -> torch.Tensor:
        return (self.total / self.count).float()

    def rms(self, centred: bool = False) -> torch.Tensor:
        return (self.squares / self.count - centred * (self.total / self.count) ** 2).clamp_min(0).sqrt().float()


@dataclass
class Evidence:
    """``inputs`` are the statistics of all that the readers read, on the samples that are not set aside.

    ``judged`` has some of the others by reader, and ``rounded`` the statistics of each member with a static range.
    """

    inputs: Statistics = field(default_factory=Statistics)
    judged: dict[Node, list[torch.Tensor]] = field(default_factory=dict)
    rounded: dict[Node, Statistics] = field(default_factory=dict)


@dataclass(frozen=True)
class Change:
    """The channels become ``(x + shift) * factors``."""

    factors: torch.Tensor | None = None
    shift: torch.Tensor | None = None


Candidates = Callable[[Channels, Evidence], Iterator[Change]]


def balance(network: Network, groups: Sequence[Channels], samples: Samples, candidates: Candidates, step: str) -> None:
    """One pass of the float model over the samples. Changes are made at its end, since they would upset it."""
    evidence = {group: Evidence() for group in groups}
    watched = {
        node: group for group in groups for node in group.members if node in network.ranges and _static(network, node)
    }
    energies = {layer.source: Statistics() for group in groups for layer in group.writers if _is_per_tensor(layer)}

    def watch(node: Node, _: int, value: Any) -> None:
        if (group := watched.get(node)) in evidence:
            evidence[group].rounded.setdefault(node, Statistics()).add(value, group.members[node])

    stream, readers = samples.stream(True, 1, watch), {layer: group for group in groups for layer in group.readers}
    chosen: list[tuple[Channels, Change, dict[Range, float]]] = []
    stages = network.by_input()
    for done, layers in enumerate(stages):
        network.context.progress(step, done, len(stages))
        if not evidence:
            break
        stream.run(layers[0].node)
        source, axis, group = layers[0].source, layers[0].axis, readers.get(layers[0])
        for is_judged, x in samples.of(stream, source, axis) if group or source in energies else ():
            if source in energies:
                energies[source].add(x.reshape(-1, 1), -1)
            if group and not is_judged:
                evidence[group].inputs.add(x, axis)
            elif group:
                _keep(evidence[group].judged.setdefault(source, []), x, layers[0], len(samples.judged))
        if group and all(layer.source in evidence[group].judged for layer in group.readers):
            if all(layer.node <= layers[0].node or layer in layers for layer in group.readers):
                found = evidence.pop(group)
                if found.inputs.count and (best := _best(network, group, found, energies, candidates)):
                    chosen.append((group, *best))
    for group, change, growths in chosen:
        if change.shift is not None:
            group.shift(network, change.shift)
        if change.factors is not None:
            group.scale(network, change.factors)
        for item, growth in growths.items():
            item.factor *= growth


def _static(network: Network, node: Node) -> bool:
    return network.ranges[node].scale is not None


def _is_per_tensor(layer: Layer) -> bool:
    return layer.rounded is not None and layer.rounded.grid.group is None


def _keep(kept: list[torch.Tensor], x: torch.Tensor, layer: Layer, samples: int) -> None:
    if layer.is_linear:
        rows = x.reshape(-1, x.shape[-1])
        kept.append(rows[:: max(1, math.ceil(len(rows) * samples / _JUDGED_ROWS))].clone())
    elif sum(item.numel() for item in kept) < _JUDGED_VALUES:
        kept.append(x)


def _best(
    network: Network, group: Channels, evidence: Evidence, energies: dict[Node, Statistics], candidates: Candidates
) -> tuple[Change, dict[Range, float]] | None:
    judges = [_Judge(layer, evidence.judged[layer.source]) for layer in group.readers]

    def error(change: Change, growths: dict[Range, float]) -> float:
        noise = _writers_noise(network, group, evidence, energies, change, growths)
        return sum(judge.error(change, growths, noise) for judge in judges)

    best, least = None, error(Change(), {}) * (1 - _LEAST_GAIN)
    for change in candidates(group, evidence):
        growths = _growths(network, group, evidence, change)
        if growths is not None and (found := error(change, growths)) < least:
            best, least = (change, growths), found
    return best


def _growths(network: Network, group: Channels, evidence: Evidence, change: Change) -> dict[Range, float] | None:
    """How much each static range must grow to clip no more than before. None if one of them cannot change."""
    growths: dict[Range, float] = {}
    for item in dict.fromkeys(network.ranges[node] for node in group.members if node in network.ranges):
        if item.scale is None or change.factors is None:
            continue
        seen = [evidence.rounded.get(node) for node in item.nodes]
        if not item.is_adjustable or None in seen:
            return None
        low, high = item.ends
        sides = [part.most / high for part in seen if part and high] + [
            part.least / low for part in seen if part and low
        ]
        filled = torch.stack(sides).amax(0).clamp_min(0)
        growths[item] = float((filled * change.factors).max() / filled.max())
    return growths if all(growth > 0 for growth in growths.values()) else None


def _writers_noise(
    network: Network,
    group: Channels,
    evidence: Evidence,
    energies: dict[Node, Statistics],
    change: Change,
    growths: dict[Range, float],
) -> torch.Tensor:
    """The mean square of each channel's error before the readers round it, as far as the factors bear on it."""
    factors = torch.ones_like(evidence.inputs.mean) if change.factors is None else change.factors
    noise = torch.zeros_like(factors)
    for layer in filter(_is_per_tensor, group.writers):
        assert layer.rounded is not None
        weight = rescaled(layer.exact(), factors, None)
        wrong = layer.rounded.grid.nearest(weight).values() - weight
        noise += wrong.flatten(1).square().sum(1) * energies[layer.source].rms().square()
    read = {layer.rounding for layer in group.readers}
    for item in {network.ranges[node]: None for node in evidence.rounded if network.ranges[node] not in read}:
        noise += ((item.scale or 0) * item.factor * growths.get(item, 1)) ** 2 / 12
    return noise / factors.square()


class _Judge:
    """One reader's error, as a share of its result's variance. Of a very wide layer, some outputs stand for all."""

    def __init__(self, layer: Layer, inputs: list[torch.Tensor]) -> None:
        self._layer, self._inputs = layer, [torch.cat(inputs)] if layer.is_linear else inputs
        weight = layer.exact()
        self._weight = weight[:: math.ceil(len(weight) / _JUDGED_OUTPUTS)] if layer.is_linear else weight
        self._results = [layer.apply(x, self._weight) for x in self._inputs]
        self._places = sum(y.numel() // len(self._weight) for y in self._results)
        self._gains = layer.input_gains(self._weight)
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
        for x, y in zip(self._inputs, self._results, strict=True):
            x = x if shift is None else x + shift
            x = x if factors is None else x * factors.reshape(-1, *[1] * (-1 - layer.axis))
            x = layer.rounding.round(x, growths.get(layer.rounding, 1)) if layer.rounding else x
            bias = None if shift is None else -(self._weight @ shift)
            total += float((layer.apply(x, weight, bias) - y).square().sum())
        return total / self._size if self._size else 0.0


def normalized(factors: torch.Tensor, widest: float) -> torch.Tensor:
    """Around 1, and at most ``widest`` times that either way: a channel may be dead only in the samples."""
    logs = factors.log().nan_to_num(0.0, math.nan, math.nan)
    return (logs - logs.nanmedian()).nan_to_num(0.0).clamp(-math.log(widest), math.log(widest)).exp()
