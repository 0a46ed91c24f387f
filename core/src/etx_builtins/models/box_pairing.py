"""Pair the program's boxes with the model's by their overlap.

Nearly equal scores can change which boxes a detector returns, and in what order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from etx.job.method import Method
from etx.spec.extensions import OutputAligner, PairedOutputs
from etx.spec.metrics import Boxes
from etx_builtins.models.detections import Detections
from etx_builtins.models.overlaps import overlaps

# Two boxes count as the same from this IoU on: in a float32 program, and in any other.
_IOU_EXACT, _IOU_COARSE = 0.99, 0.5
# Float32 scores that differ by less than this fraction of the best score may swap positions.
_TIE = 2e-5
# In lower precision, the tolerance follows the errors of the paired scores. It is capped at this fraction of the best
# score, so that a worse program is not excused more.
_WIDEST_TIE = 0.1
# In lower precision, only boxes with at least this fraction of the best score count.
_CONFIDENT = 0.3
# A list with at least this many boxes is assumed to be cut at a fixed count. Its last box may then be swapped for one
# that was left out.
_TRUNCATED_LENGTH = 8


@dataclass(frozen=True)
class Pairing:
    """The result of pairing two lists of boxes.

    ``pairs`` holds the model's row and the program's row of each pair. A row of the model without a partner is ``tied``
    if it may have lost a tie, and ``missed`` otherwise. ``spurious`` counts the program's boxes that have no partner
    and no such excuse.
    """

    pairs: np.ndarray
    missed: np.ndarray
    tied: np.ndarray
    spurious: int

    @property
    def wrong(self) -> int:
        """Return the number of wrong boxes. One that moved or changed class is missed and spurious, but counts once."""
        return max(len(self.missed), self.spurious)


class BoxAligner(OutputAligner):
    """An aligner for one ``group`` of a detector's outputs: its boxes, and their scores, labels and the like."""

    row_name = "boxes"

    def __init__(self, method: Method, group: Detections) -> None:
        self._group = group
        self.row_axes = dict.fromkeys(
            (group.boxes, *group.members), len(method.signature.outputs[group.boxes].shape) - 2
        )

    def align(
        self, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor], is_exact: bool
    ) -> Sequence[torch.Tensor]:
        if not can_pair(self._group, expected, actual):
            return actual
        return in_model_order(self._group, expected, actual, is_exact)

    def pair(self, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor], is_exact: bool) -> PairedOutputs:
        if not can_pair(self._group, expected, actual):
            return PairedOutputs(expected, actual)
        found = pair(self._group, expected, actual, is_exact)
        sides = paired_rows(self._group, found, expected, actual)
        return PairedOutputs(*sides, paired=len(found.pairs), wrong=found.wrong, tied=len(found.tied))


def pair(group: Detections, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor], exact: bool) -> Pairing:
    """Pair the boxes of ``actual`` with those of ``expected``. ``exact`` says that the program computes in float32."""
    wanted, got = group.read(expected), group.read(actual)
    likeness = _similarity(wanted, got) * (
        _image_indices(expected[group.boxes])[:, None] == _image_indices(actual[group.boxes])
    )
    gaps = np.nan_to_num(abs(wanted.scores[:, None] - got.scores))
    pairs = _pair_greedily(likeness >= (_IOU_EXACT if exact else _IOU_COARSE), likeness - gaps)
    if exact:
        tolerance = _TIE * abs(wanted.scores).max(initial=0)
        # A box may move only to the position of a box with an equal score.
        if len(wanted.scores) == len(got.scores):
            moved = abs(wanted.scores[pairs[:, 0]] - wanted.scores[pairs[:, 1]])
            pairs = pairs[(pairs[:, 0] == pairs[:, 1]) | (moved <= 2 * tolerance)]
    else:
        tolerance = 4 * np.sqrt(np.square(gaps[tuple(pairs.T)]).sum() / max(len(pairs), 1))
        tolerance = min(tolerance, _WIDEST_TIE * abs(wanted.scores).max(initial=0))
    lone = [np.setdiff1d(np.arange(len(side.scores)), rows) for side, rows in zip((wanted, got), pairs.T, strict=True)]
    is_open = [
        _may_be_tied(side.scores[rows], wanted.scores, got.scores, tolerance, exact)
        for side, rows in zip((wanted, got), lone, strict=True)
    ]
    if not exact:
        least = _CONFIDENT * wanted.scores.max(initial=0)
        pairs = pairs[~(wanted.scores[pairs[:, 0]] < least)]
        counts = [~(side.scores[rows] < least) for side, rows in zip((wanted, got), lone, strict=True)]
        lone, is_open = ([item[kept] for item, kept in zip(items, counts, strict=True)] for items in (lone, is_open))
    return Pairing(pairs, lone[0][~is_open[0]], lone[0][is_open[0]], int((~is_open[1]).sum()))


def _image_indices(boxes: torch.Tensor) -> np.ndarray:
    """Return, for each box, the index of its image in the batch."""
    return np.arange(boxes.shape[:-2].numel()).repeat(boxes.shape[-2])


def _similarity(wanted: Boxes, got: Boxes) -> np.ndarray:
    """Return the similarity of each pair of boxes, which is 0 for different classes.

    It is mostly their IoU. Boxes that have no area, or that are not given as corners, are compared by their distance.
    """
    with np.errstate(all="ignore"):
        distance = abs(wanted.boxes[:, None] - got.boxes).max(-1) / max(abs(wanted.boxes).max(initial=0), 1e-30)
        is_same = (np.isnan(wanted.boxes[:, None]) == np.isnan(got.boxes)).all(-1) & ~(distance > 0)
        alike = np.fmax(np.fmax(overlaps(wanted.boxes, got.boxes), 1 - 50 * distance), is_same)
    return alike * (wanted.labels[:, None] == got.labels)


def _pair_greedily(fits: np.ndarray, quality: np.ndarray) -> np.ndarray:
    """Choose pairs greedily, best first. Among equally good pairs, the one whose rows are closest comes first."""
    rows, columns = fits.nonzero()
    chosen: dict[int, int] = {}
    taken: set[int] = set()
    for index in np.lexsort([abs(rows - columns), -quality[rows, columns].round(5)]):
        if rows[index] not in chosen and columns[index] not in taken:
            chosen[rows[index]] = columns[index]
            taken.add(columns[index])
    return np.array(sorted(chosen.items()), np.int64).reshape(-1, 2)


def _may_be_tied(scores: np.ndarray, wanted: np.ndarray, got: np.ndarray, tolerance: float, exact: bool) -> np.ndarray:
    """Tell for each of these boxes whether rounding may have decided that it was kept."""
    is_cut = len(wanted) == len(got) >= _TRUNCATED_LENGTH or (
        not exact and min(len(wanted), len(got)) >= _TRUNCATED_LENGTH
    )
    at_the_cut = is_cut & (abs(scores - wanted.min(initial=np.inf)) <= tolerance)
    equals = (abs(scores[:, None] - wanted) <= tolerance).sum(1)
    return at_the_cut | (exact & (equals > 1) & (len(got) > 0))


def paired_rows(
    group: Detections, pairing: Pairing, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return both lists of outputs with only the paired rows."""
    sides = list(expected), list(actual)
    for side, rows in zip(sides, torch.from_numpy(pairing.pairs).T, strict=True):
        batch = side[group.boxes].dim() - 2
        for index in group.members:
            side[index] = side[index].flatten(0, batch)[rows][(None,) * batch]
    return sides


def in_model_order(
    group: Detections, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor], exact: bool
) -> list[torch.Tensor]:
    """Return ``actual`` with each box in its partner's row. A row without a partner takes the model's values.

    If an exact program has found wrong boxes, ``actual`` is returned unchanged.
    """
    pairing, result = pair(group, expected, actual, exact), list(actual)
    if not exact or not pairing.wrong:
        batch, (rows, own) = expected[group.boxes].dim() - 2, torch.from_numpy(pairing.pairs).T
        for index in group.members:
            flat = expected[index].flatten(0, batch).index_copy(0, rows, actual[index].flatten(0, batch)[own])
            result[index] = flat.reshape(expected[index].shape)
    return result


def can_pair(group: Detections, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]) -> bool:
    """Tell whether the outputs have the same types and shapes, except for the number of boxes."""
    axis = expected[group.boxes].dim() - 2

    def form(side: Sequence[torch.Tensor]) -> list[object]:
        members = [side[index] for index in group.members]
        return [(x.dtype, x.shape[:axis], x.shape[axis + 1 :]) for x in members] + [
            len({x.shape[axis] for x in members})
        ]

    return form(expected) == form(actual) and form(expected)[-1] == 1
