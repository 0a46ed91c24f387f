"""Find the label of each row of a sample. What a label means is for the metrics to say."""

from __future__ import annotations

import collections
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from etx.data.arrays import Array, Arrays
from etx.data.layout import Layout
from etx.errors import UsageError
from etx.program.signature import Axis, Signature

Item = TypeVar("Item")

FORMS = (
    "Give --eval with class folders, a table with a label column, an .npz with a labels array, or recordings with "
    "transcripts. In Python, give each sample as etx.Labelled(inputs, labels)."
)


def has_batch(signature: Signature) -> bool:
    """Whether the first axis of the first input is also that of an output. Otherwise a call is one row."""
    first = signature.inputs[0].shape[:1] if signature.inputs else ()
    alike = [first, (None,)] if first and isinstance(first[0], Axis) else [first]
    return bool(first) and any(spec.shape[:1] in alike for spec in signature.outputs)


def rows_in(tensors: Sequence[torch.Tensor], signature: Signature) -> int:
    return len(tensors[0]) if has_batch(signature) and tensors[0].dim() else 1


def by_row(labels: Any, tensors: Sequence[torch.Tensor], signature: Signature) -> list[Any] | None:
    """Of a sample that was given in Python. Each is a text, a number or a tensor."""
    if labels is None:
        return None
    is_many = isinstance(labels, list | tuple) or getattr(labels, "ndim", 0) > 0
    found = list(labels) if is_many and has_batch(signature) else [labels]
    if len(found) != (rows := rows_in(tensors, signature)):
        raise UsageError(
            f"There are {len(found)} labels for {rows} rows.", "Give one for each row of the batch.", code="bad-labels"
        )
    return list(map(_plain, found))


def _plain(label: Any) -> Any:
    if isinstance(label, list | tuple | np.ndarray | np.generic):
        if (array := np.asarray(label)).dtype.kind in "biuf":
            label = torch.tensor(array.astype(np.int64) if array.dtype.kind != "f" else array)
        else:
            return array.item() if array.size == 1 else array.tolist()
    return label.item() if isinstance(label, torch.Tensor) and not label.dim() else label


def taken_from(arrays: Arrays, signature: Signature) -> Array | None:
    """Remove a file's labels from its arrays, unless they are an input."""
    inputs = {spec.name for spec in signature.inputs}
    names = [key for key in arrays if str(key).lower() in ("labels", "label") and key not in inputs]
    return arrays.pop(names[0]) if names else None


def of_array(path: Path, labels: Array, layout: Layout, signature: Signature) -> list[Any]:
    """One for each row of the file's samples, in order."""
    shape, how = layout.arrays[0].shape, layout.hows[0]
    if has_batch(signature):
        leading = {"stacked": shape[:2], "unbatched": (1,)}.get(how, shape[:1])
    else:
        leading = ({"stacked": shape[0], "joined": -(-shape[0] // layout.rows[0])}.get(how, 1) if shape else 1,)
    rows, count = int(np.prod(leading)), labels.shape[0] if labels.shape else 1
    is_stacked = len(leading) == 2 and labels.shape[:2] == leading
    if not is_stacked and count != rows:
        raise UsageError(
            f"{path} has {count} labels for {rows} samples.", "Give one label for each.", code="bad-labels"
        )
    values = labels.texts() if labels.texts else labels.whole()
    return list(map(_plain, values.reshape(rows, *labels.shape[1 + is_stacked :])))


def class_of(file: Path, root: Path) -> str | None:
    """The name of the folder of ``root`` that the file is in."""
    *folders, _ = file.relative_to(root).parts or ("",)
    return folders[0] if folders else None


def spread_classes(labelled: Iterable[tuple[Item, Any]]) -> list[tuple[Item, Any]]:
    """Reorder ``(item, label)`` pairs so that any first part of them has each class in its proportion.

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
