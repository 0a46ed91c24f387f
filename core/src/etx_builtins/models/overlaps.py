"""Compute how much boxes overlap."""

from __future__ import annotations

import numpy as np


def overlaps(first: np.ndarray, second: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """Return the intersection over union of each pair of boxes.

    Against a crowd, the divisor is the first box's area.
    """
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(min=0).prod(-1)
    own, other = ((boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (first, second))
    whole = np.where(is_crowd, own[:, None], own[:, None] + other - shared)
    return np.divide(shared, whole, out=np.zeros_like(shared), where=whole > 0)
