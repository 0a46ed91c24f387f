"""What the samples show of a set of channels, and what may be done to it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node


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
class ActivationStatistics:
    """``inputs`` are the statistics of all that the readers read, on the samples that are not set aside.

    ``judged`` has some of the others by reader, ``probed`` the probes likewise, and ``rounded`` the statistics of each
    member with a static range.
    """

    inputs: Statistics = field(default_factory=Statistics)
    judged: dict[Node, list[torch.Tensor]] = field(default_factory=dict)
    probed: dict[Node, list[torch.Tensor]] = field(default_factory=dict)
    rounded: dict[Node, Statistics] = field(default_factory=dict)


@dataclass(frozen=True)
class Change:
    """The channels become ``(x + shift) * factors``."""

    factors: torch.Tensor | None = None
    shift: torch.Tensor | None = None
