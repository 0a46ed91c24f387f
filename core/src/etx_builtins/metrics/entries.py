"""Hold each sample's contribution to a metric, and compute the metric over several samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from etx_builtins.metrics.resolve import Metric


@dataclass(frozen=True)
class Entry:
    """One sample's predictions and labels. ``size`` is the number of its decisions, tokens or words."""

    of_float: Any
    of_program: Any
    labels: Any
    size: int = 1


def computed(metric: Metric, entries: Sequence[Entry], side: str) -> float:
    """Return the metric for one ``side`` of the entries, which is ``of_float`` or ``of_program``.

    The labels are joined again on each call, since a metric's function may write to them.
    """
    parts = ([getattr(entry, name) for entry in entries] for name in (side, "labels"))
    return metric.compute(*(_join(items, metric.spec.takes in ("classes", "tokens")) for items in parts))


def _join(items: Sequence[Any], has_decisions: bool) -> Any:
    """Join the samples' values into one tensor if their shapes allow that, and otherwise into a list."""
    if isinstance(items[0], dict):
        return {name: _join([item[name] for item in items], has_decisions) for name in items[0]}
    if has_decisions:
        return torch.cat(list(items))
    if all(isinstance(item, torch.Tensor) and item.shape == items[0].shape for item in items):
        return torch.stack(list(items))
    return torch.tensor(items) if all(isinstance(item, int | float) for item in items) else list(items)


LABEL_FORMS = (
    "Give --eval with class folders, a table with a label column, an .npz with a labels array, or recordings with "
    "transcripts. In Python, give each sample as etx.Labelled(inputs, labels)."
)
