"""Find the labels that come with a file of arrays: among its arrays, or as the name of its folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from etx.data.labels import has_batch, plain
from etx.errors import UsageError
from etx.program.signature import Signature
from etx_builtins.arrays.files import Array, Arrays
from etx_builtins.arrays.layout import Layout


def pop_labels(arrays: Arrays, signature: Signature) -> Array | None:
    """Remove the array of labels from ``arrays`` and return it.

    An array that is an input of the method is left alone.
    """
    inputs = {spec.name for spec in signature.inputs}
    names = [key for key in arrays if str(key).lower() in ("labels", "label") and key not in inputs]
    return arrays.pop(names[0]) if names else None


def labels_per_row(path: Path, labels: Array, layout: Layout, signature: Signature) -> list[Any]:
    """Return one label for each row of the file's samples, in order."""
    shape, how = layout.arrays[0].shape, layout.arrangements[0]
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
    return list(map(plain, values.reshape(rows, *labels.shape[1 + is_stacked :])))


def class_of(file: Path, root: Path) -> str | None:
    """Return the name of the subfolder of ``root`` that holds ``file``, or None if the file is directly in ``root``."""
    *folders, _ = file.relative_to(root).parts or ("",)
    return folders[0] if folders else None
