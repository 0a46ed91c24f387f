"""Choose factors and shifts for sets of channels, by the error that their readers then make on held-out samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from etx_plugin_common.fitting.channels import Channels
from etx_plugin_common.fitting.layer_errors import ErrorEstimator, Trial, is_per_tensor, writers_noise
from etx_plugin_common.fitting.statistics import ActivationStatistics, Change, Statistics
from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.network import Network
from etx_plugin_common.simulation.ranges import Range, unrounded
from etx_plugin_common.simulation.samples import Samples

_JUDGED_ROWS, _JUDGED_VALUES = 512, 2**20


Candidates = Callable[[Channels, ActivationStatistics], Iterator[Change]]


def balance(
    network: Network, groups: Sequence[Channels], samples: Samples, candidates: Candidates, least_gain: float, step: str
) -> None:
    """Apply the best of the ``candidates`` to each group of channels.

    A change must reduce the error by the fraction ``least_gain``, and must not be much worse than no change on any
    probe. The float model runs over the samples once. The changes are applied afterwards, since they would disturb that
    run.
    """
    statistics = {group: ActivationStatistics() for group in groups}
    rounded = ((unrounded(node), group) for group in groups for item in group.static_ranges for node in item.nodes)
    watched = {node: group for node, group in rounded if node in group.members}
    energies = {layer.source: Statistics() for group in groups for layer in group.writers if is_per_tensor(layer)}

    def watch(node: Node, number: int, value: Any) -> None:
        if number < samples.count and (group := watched.get(node)) in statistics:
            statistics[group].rounded.setdefault(node, Statistics()).add(value, group.members[node])

    stream, readers = samples.stream(True, 1, watch), {layer: group for group in groups for layer in group.readers}
    chosen: list[tuple[Channels, Change, dict[Range, float]]] = []
    stages = network.by_input()
    for done, layers in enumerate(stages):
        network.context.progress(step, done, len(stages))
        if not statistics:
            break
        stream.run(layers[0].node)
        source, axis, group = layers[0].source, layers[0].axis, readers.get(layers[0])
        for is_judged, x in samples.of(stream, source, axis) if group or source in energies else ():
            if source in energies:
                energies[source].add(x.reshape(-1, 1), -1)
            if group and not is_judged:
                statistics[group].inputs.add(x, axis)
            elif group:
                _keep(statistics[group].judged.setdefault(source, []), x, layers[0], len(samples.judged))
        if group:
            probed = (x for x in samples.probed(stream, source, axis) if x.isfinite().all())
            statistics[group].probed[source] = [
                _rows(x, len(samples.probes)) if layers[0].is_linear else x for x in probed
            ]
        if group and all(layer.source in statistics[group].judged for layer in group.readers):
            if all(layer.node <= layers[0].node or layer in layers for layer in group.readers):
                found = statistics.pop(group)
                if found.inputs.count and (best := _best_change(group, found, energies, candidates, least_gain)):
                    chosen.append((group, *best))
    for group, change, growths in chosen:
        if change.shift is not None:
            group.shift(network, change.shift)
        if change.factors is not None:
            group.scale(network, change.factors)
        for item, growth in growths.items():
            item.factor *= growth


def _keep(kept: list[torch.Tensor], x: torch.Tensor, layer: Layer, samples: int) -> None:
    if layer.is_linear:
        kept.append(_rows(x, samples))
    elif sum(item.numel() for item in kept) < _JUDGED_VALUES:
        kept.append(x)


def _rows(x: torch.Tensor, samples: int) -> torch.Tensor:
    """Return one sample's share of the rows on which a linear layer is judged."""
    rows = x.reshape(-1, x.shape[-1])
    return rows[:: max(1, math.ceil(len(rows) * samples / _JUDGED_ROWS))].clone()


def _best_change(
    group: Channels,
    statistics: ActivationStatistics,
    energies: dict[Node, Statistics],
    candidates: Candidates,
    least_gain: float,
) -> tuple[Change, dict[Range, float]] | None:
    """Return the best acceptable change of the group with the growth of its ranges, or None."""
    judges = [
        ErrorEstimator(layer, statistics.judged[layer.source], statistics.probed[layer.source])
        for layer in group.readers
    ]

    def trial(change: Change, growths: dict[Range, float]) -> Trial:
        return Trial(change, growths, writers_noise(group, statistics, energies, change, growths))

    def error(tried: Trial) -> float:
        return sum(judge.error(tried) for judge in judges)

    unchanged, better = trial(Change(), {}), list[tuple[float, Trial]]()
    most = error(unchanged) * (1 - least_gain)
    for change in candidates(group, statistics):
        growths = _growths(group, statistics, change)
        if growths is not None and (found := error(tried := trial(change, growths))) < most:
            better.append((found, tried))
    for _, tried in sorted(better, key=lambda pair: pair[0]):
        if all(judge.admits(tried, unchanged) for judge in judges):
            return tried.change, tried.growths
    return None


def _growths(group: Channels, statistics: ActivationStatistics, change: Change) -> dict[Range, float] | None:
    """Return the factor by which each static range must grow to clip no more than before, or None if one cannot."""
    growths: dict[Range, float] = {}
    if change.factors is None:
        return growths
    for item in group.static_ranges:
        seen = [statistics.rounded.get(unrounded(node)) for node in item.nodes]
        if not item.is_adjustable or None in seen:
            return None
        low, high = item.ends
        sides = [part.most / high for part in seen if part and high] + [
            part.least / low for part in seen if part and low
        ]
        filled = torch.stack(sides).amax(0).clamp_min(0)
        growths[item] = float((filled * change.factors).max() / filled.max())
    return growths if all(growth > 0 for growth in growths.values()) else None


def normalized(factors: torch.Tensor, widest: float) -> torch.Tensor:
    """Scale the factors to a median of 1, and limit them to ``widest`` times that in either direction.

    The limit is needed because a channel may be dead only in the samples.
    """
    logs = factors.log().nan_to_num(0.0, math.nan, math.nan)
    return (logs - logs.nanmedian()).nan_to_num(0.0).clamp(-math.log(widest), math.log(widest)).exp()
