"""Hold the statistics of a set of channels, and describe a change to those channels."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node


@dataclass
class Statistics:
    """Running statistics of each channel of a tensor."""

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
class ActivationStatistics:
    """What the samples show about one set of channels.

    ``inputs`` covers everything that the readers receive, on the samples that are not held out. ``judged`` keeps some
    held-out values for each tensor that is read, and ``probed`` does the same for the probes. ``rounded`` covers each
    member that has a static range.
    """

    inputs: Statistics = field(default_factory=Statistics)
    judged: dict[Node, list[torch.Tensor]] = field(default_factory=dict)
    probed: dict[Node, list[torch.Tensor]] = field(default_factory=dict)
    rounded: dict[Node, Statistics] = field(default_factory=dict)


@dataclass(frozen=True)
class Change:
    """A change that turns the channels ``x`` into ``(x + shift) * factors``."""

    factors: torch.Tensor | None = None
    shift: torch.Tensor | None = None
