"""Find the label of each row of a sample. The metrics decide what a label means."""

from __future__ import annotations

import collections
import random
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from etx.errors import UsageError
from etx.program.signature import Axis, Signature

Item = TypeVar("Item")


def has_batch(signature: Signature) -> bool:
    """Tell whether the first input and some output share their first axis. If not, a call counts as one row."""
    first = signature.inputs[0].shape[:1] if signature.inputs else ()
    alike = [first, (None,)] if first and isinstance(first[0], Axis) else [first]
    return bool(first) and any(spec.shape[:1] in alike for spec in signature.outputs)


def rows_in(tensors: Sequence[torch.Tensor], signature: Signature) -> int:
    return len(tensors[0]) if has_batch(signature) and tensors[0].dim() else 1


def by_row(labels: Any, tensors: Sequence[torch.Tensor], signature: Signature) -> list[Any] | None:
    """Return one label per row for a sample that was given in Python. Each is a text, a number or a tensor."""
    if labels is None:
        return None
    is_many = isinstance(labels, list | tuple) or getattr(labels, "ndim", 0) > 0
    found = list(labels) if is_many and has_batch(signature) else [labels]
    if len(found) != (rows := rows_in(tensors, signature)):
        raise UsageError(
            f"There are {len(found)} labels for {rows} rows.", "Give one for each row of the batch.", code="bad-labels"
        )
    return list(map(plain, found))


def plain(label: Any) -> Any:
    """Return a label as a Python value, or as a tensor if it is an array of numbers."""
    if isinstance(label, list | tuple | np.ndarray | np.generic):
        if (array := np.asarray(label)).dtype.kind in "biuf":
            label = torch.tensor(array.astype(np.int64) if array.dtype.kind != "f" else array)
        else:
            return array.item() if array.size == 1 else array.tolist()
    return label.item() if isinstance(label, torch.Tensor) and not label.dim() else label


def spread_classes(labelled: Iterable[tuple[Item, Any]]) -> list[tuple[Item, Any]]:
    """Reorder ``(item, label)`` pairs so that every prefix of the list has each class in its overall proportion.

    The order is the same in every run. It is slightly irregular, so that taking every fifth item skips no class.
    """
    classes, chance = collections.defaultdict(list), random.Random(0)
    for pair in labelled:
        classes[pair[1]].append(pair)
    placed = [
        ((rank + chance.random()) / len(members), pair)
        for members in classes.values()
        for rank, pair in enumerate(members)
    ]
    return [pair for _, pair in sorted(placed, key=lambda item: item[0])]
