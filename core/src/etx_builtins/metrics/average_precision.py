"""Compute COCO's mean average precision: over the classes, 101 levels of recall, and IoU from 0.5 to 0.95."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from etx.spec.metrics import Boxes
from etx_builtins.models.overlaps import overlaps

_IOU_THRESHOLDS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
_MOST_BOXES_PER_CLASS = 100


def mean_average_precision(found: Sequence[Boxes], right: Sequence[Boxes]) -> float:
    labels, scores, outcomes = map(np.concatenate, zip(*map(_outcomes, found, right), strict=True))
    wanted = np.concatenate([image.labels[~image.is_crowd] for image in right])
    precisions = []
    for label, count in zip(*np.unique(wanted, return_counts=True), strict=True):
        own = outcomes[labels == label][np.argsort(-scores[labels == label], kind="stable")]
        hits, misses = (own > 0).cumsum(0), (own < 0).cumsum(0)
        best = np.maximum.accumulate((hits / (hits + misses).clip(min=1))[::-1])[::-1]
        for recall, precision in zip((hits / count).T, best.T, strict=True):
            precisions.append(np.append(precision, 0)[np.searchsorted(recall, _RECALLS)].mean())
    return float(np.mean(precisions)) if precisions else math.nan


@functools.lru_cache(1 << 14)  # Bootstrapping the intervals draws each image hundreds of times.
def _outcomes(found: Boxes, right: Boxes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels, scores and outcomes of the boxes that were found in one image.

    At each IoU threshold, the outcome is 1 for a hit, -1 for a false positive, and 0 for a box in a crowd region.
    """
    order = np.argsort(-found.scores, kind="stable")
    order = order[
        [(found.labels[order[:n]] == found.labels[i]).sum() < _MOST_BOXES_PER_CLASS for n, i in enumerate(order)]
    ]
    shares = overlaps(found.boxes[order], right.boxes, right.is_crowd) * (found.labels[order, None] == right.labels)
    outcomes, is_free = (
        -np.ones((len(order), len(_IOU_THRESHOLDS))),
        np.ones((len(_IOU_THRESHOLDS), len(right.labels)), bool),
    )
    for row in np.flatnonzero((shares >= _IOU_THRESHOLDS[0]).any(1)):
        for level, least in enumerate(_IOU_THRESHOLDS):
            fits = (shares[row] >= least) & is_free[level]
            if (fits & ~right.is_crowd).any():
                outcomes[row, level], is_free[level, (shares[row] * (fits & ~right.is_crowd)).argmax()] = 1, False
            elif fits.any():
                outcomes[row, level] = 0
    return found.labels[order], found.scores[order], outcomes
