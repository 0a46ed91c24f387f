"""One sample's part of a metric, and the metric over several of those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from etx_builtins.metrics.resolve import Metric


@dataclass(frozen=True)
class Entry:
    """One sample's part of the predictions and the labels. ``size`` counts its decisions, tokens or words."""

    of_float: Any
    of_program: Any
    labels: Any
    size: int = 1


def computed(metric: Metric, entries: Sequence[Entry], side: str) -> float:
    """The figure of ``of_float`` or of ``of_program``. Each gets labels of its own, since it may write to them."""
    parts = ([getattr(entry, name) for entry in entries] for name in (side, "labels"))
    return metric.compute(*(_joined(items, metric.spec.takes in ("classes", "tokens")) for items in parts))


def _joined(items: Sequence[Any], has_decisions: bool) -> Any:
    """One tensor where the samples' shapes allow, and else a list."""
    if isinstance(items[0], dict):
        return {name: _joined([item[name] for item in items], has_decisions) for name in items[0]}
    if has_decisions:
        return torch.cat(list(items))
    if all(isinstance(item, torch.Tensor) and item.shape == items[0].shape for item in items):
        return torch.stack(list(items))
    return torch.tensor(items) if all(isinstance(item, int | float) for item in items) else list(items)


LABEL_FORMS = (
    "Give --eval with class folders, a table with a label column, an .npz with a labels array, or recordings with "
    "transcripts. In Python, give each sample as etx.Labelled(inputs, labels)."
)
