"""Take as many calibration samples as a pass can use, and hold some out to judge its result on."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from etx_plugin_common.simulation import probes
from etx_plugin_common.simulation.network import CannotFitError, Network
from etx_plugin_common.simulation.spool import Spool
from etx_plugin_common.simulation.stream import Stream, Watcher

_JUDGED_SHARE, _GOLDEN_RATIO = 1 / 6, (1 + 5**0.5) / 2
# Samples can be large: each step of a decoder carries the whole output of its encoder.
_MOST_SAMPLES, _MOST_BYTES = 400, 2**30


class Samples:
    """The samples of a fitting pass, split into ``fitted`` and held-out ``judged`` ones.

    At least ``fewest`` are taken if there are that many, and then more until a typical layer has received ``rows``
    rows. The samples are numbered from 0 to ``count - 1``, and the ``probes`` follow.
    """

    def __init__(self, network: Network, rows: int, fewest: int) -> None:
        self._network, self._inputs = network, [Spool() for _ in network.inputs]
        self.count, self._rows, masks = 0, list[float](), list(range(len(network.inputs)))
        rows_per_element, starts, size = None, list[int](), 0
        for sample in itertools.islice(network.context.samples(), _MOST_SAMPLES):
            if not all(tensor.numel() for tensor in sample):
                continue
            _append(self._inputs, sample)
            if not self._continues(sample):
                starts.append(self.count)
            self.count += 1
            masks = [index for index in masks if _is_mask(sample[index])]
            elements = max(sum(tensor.numel() for tensor in sample), 1)
            rows_per_element = rows_per_element or self._typical_rows() / elements
            self._rows.append(rows_per_element * elements)
            size += sum(tensor.nbytes for tensor in sample)
            if (self.count >= fewest and sum(self._rows) >= rows) or (self.count > 1 and size > _MOST_BYTES):
                break
        if self.count < 2:
            raise CannotFitError("it needs two samples or more: give some with --calibrate")
        self._masks = masks
        runs = [range(*ends) for ends in itertools.pairwise([*starts, self.count])]
        runs = runs if len(runs) > 1 else [range(number, number + 1) for number in range(self.count)]
        # Hold out at uneven steps, since samples often cycle through classes. Of very few, the last is held out.
        aside = [run for place, run in enumerate(runs, 1) if place * _GOLDEN_RATIO % 1 < _JUDGED_SHARE]
        self.judged = [number for run in aside or runs[-1:] for number in run]
        self.fitted = [number for number in range(self.count) if number not in self.judged]
        self.probes = list[int]()
        for probe in probes.make(network, self._inputs, self.count):
            with contextlib.suppress(CannotFitError):  # The model may refuse such values.
                _append(alone := [Spool() for _ in probe], probe)
                Stream(network, alone, [0], exact=True).run()
                _append(self._inputs, probe)
                self.probes.append(self.count + len(self.probes))

    def stream(
        self, exact: bool, stride: int = 0, watch: Watcher | None = None, numbers: Sequence[int] | None = None
    ) -> Stream:
        """Return a stream of the samples in ``numbers``, or by default of all samples and probes."""
        numbers = numbers or range(self.count + len(self.probes))
        return Stream(self._network, self._inputs, numbers, exact, stride, watch)

    def first(self, rows: int) -> list[int]:
        """Return the numbers of the first samples that together have ``rows`` rows, or nearly that many."""
        enough = (count for count, total in enumerate(itertools.accumulate(self._rows), 1) if total >= 0.75 * rows)
        return list(range(next(enough, self.count)))

    def unpadded(self, number: int, x: torch.Tensor, axis: int = -1) -> torch.Tensor:
        """Return ``x`` without the positions that an attention mask hides.

        They are often the majority, and do not matter.
        """
        for index in self._masks if axis == -1 else ():
            if (mask := self._inputs[index][number]).shape == x.shape[:-1]:
                return x[mask.bool()]
        return x

    def of(self, stream: Stream, node: Node, axis: int) -> Iterator[tuple[bool, torch.Tensor]]:
        """Yield, for each sample, whether it is held out and the node's value."""
        for number, value in zip(range(self.count), stream.values(node), strict=False):
            yield number in self.judged, self.unpadded(number, value, axis)

    def probed(self, stream: Stream, node: Node, axis: int) -> list[torch.Tensor]:
        """Return the node's value for each probe."""
        pairs = zip(self.probes, stream.values(node, self.count), strict=True)
        return [self.unpadded(number, value, axis) for number, value in pairs]

    def _continues(self, sample: Sequence[torch.Tensor]) -> bool:
        """Tell whether the sample has a later position than the first, and so reads its predecessor's cache."""
        is_position = (tensor.dim() < 2 and tensor.numel() == 1 and not tensor.is_floating_point() for tensor in sample)
        places = itertools.compress(zip(sample, self._inputs, strict=True), is_position)
        return bool(self._network.state) and any(tensor > spool[0] for tensor, spool in places)

    def _typical_rows(self) -> float:
        layers, counts = self._network.layers, list[int]()

        def watch(node: Node, _: int, value: Any) -> None:
            if node in layers:
                counts.append(value.numel() // value.shape[layers[node].axis])

        self.stream(True, 0, watch, [0]).run()
        return max(statistics.median_high(counts), 1)


def _append(spools: Sequence[Spool], sample: Sequence[torch.Tensor]) -> None:
    for spool, tensor in zip(spools, sample, strict=True):
        spool.append(tensor)


def _is_mask(tensor: torch.Tensor) -> bool:
    if tensor.dim() != 2 or tensor.is_floating_point():
        return False
    return bool(((tensor == 0) | (tensor == 1)).all() and tensor[:, 0].all())
