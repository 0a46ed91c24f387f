"""Pair a detector's boxes with the model's by their overlap, since near-ties change which come, and in what order."""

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

# The overlap from which two boxes are one, for a float32 program and for any other.
_SAME_EXACT, _SAME_COARSE = 0.99, 0.5
# Float32 scores that are this near, as a share, may change places.
_TIE = 2e-5
# In less precision that is as far as the pairs' scores are off, up to this share, lest a worse program be excused more.
_WIDEST_TIE = 0.1
# In less precision, only boxes with this share of the best score count.
_CONFIDENT = 0.3
# A list of this many is taken to have been cut at a count, so that its last place is open to a box that was left out.
_LONG = 8


@dataclass(frozen=True)
class Pairing:
    """The rows of each pair, and the model's that have no partner: ``missed``, or ``tied`` with a box that has won."""

    pairs: np.ndarray
    missed: np.ndarray
    tied: np.ndarray
    spurious: int

    @property
    def wrong(self) -> int:
        """A box that has moved or changed its class is both missed and spurious, and counts once."""
        return max(len(self.missed), self.spurious)


class BoxAligner(OutputAligner):
    """Aligns the outputs of one ``group`` of a detector: its boxes, and their scores, labels and the like."""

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
    wanted, got = group.read(expected), group.read(actual)
    likeness = _likeness(wanted, got) * (_images(expected[group.boxes])[:, None] == _images(actual[group.boxes]))
    gaps = np.nan_to_num(abs(wanted.scores[:, None] - got.scores))
    pairs = _greedy(likeness >= (_SAME_EXACT if exact else _SAME_COARSE), likeness - gaps)
    if exact:
        tolerance = _TIE * abs(wanted.scores).max(initial=0)
        # A box may leave its place only for that of an equal score.
        if len(wanted.scores) == len(got.scores):
            moved = abs(wanted.scores[pairs[:, 0]] - wanted.scores[pairs[:, 1]])
            pairs = pairs[(pairs[:, 0] == pairs[:, 1]) | (moved <= 2 * tolerance)]
    else:
        tolerance = 4 * np.sqrt(np.square(gaps[tuple(pairs.T)]).sum() / max(len(pairs), 1))
        tolerance = min(tolerance, _WIDEST_TIE * abs(wanted.scores).max(initial=0))
    lone = [np.setdiff1d(np.arange(len(side.scores)), rows) for side, rows in zip((wanted, got), pairs.T, strict=True)]
    is_open = [
        _is_open(side.scores[rows], wanted.scores, got.scores, tolerance, exact)
        for side, rows in zip((wanted, got), lone, strict=True)
    ]
    if not exact:
        least = _CONFIDENT * wanted.scores.max(initial=0)
        pairs = pairs[~(wanted.scores[pairs[:, 0]] < least)]
        counts = [~(side.scores[rows] < least) for side, rows in zip((wanted, got), lone, strict=True)]
        lone, is_open = ([item[kept] for item, kept in zip(items, counts, strict=True)] for items in (lone, is_open))
    return Pairing(pairs, lone[0][~is_open[0]], lone[0][is_open[0]], int((~is_open[1]).sum()))


def _images(boxes: torch.Tensor) -> np.ndarray:
    return np.arange(boxes.shape[:-2].numel()).repeat(boxes.shape[-2])


def _likeness(wanted: Boxes, got: Boxes) -> np.ndarray:
    """Boxes with no area, or in another form than corners, are alike by their distance."""
    with np.errstate(all="ignore"):
        distance = abs(wanted.boxes[:, None] - got.boxes).max(-1) / max(abs(wanted.boxes).max(initial=0), 1e-30)
        is_same = (np.isnan(wanted.boxes[:, None]) == np.isnan(got.boxes)).all(-1) & ~(distance > 0)
        alike = np.fmax(np.fmax(overlaps(wanted.boxes, got.boxes), 1 - 50 * distance), is_same)
    return alike * (wanted.labels[:, None] == got.labels)


def _greedy(fits: np.ndarray, quality: np.ndarray) -> np.ndarray:
    """The best pair first, and of equal ones that whose rows are nearest."""
    rows, columns = fits.nonzero()
    chosen: dict[int, int] = {}
    taken: set[int] = set()
    for index in np.lexsort([abs(rows - columns), -quality[rows, columns].round(5)]):
        if rows[index] not in chosen and columns[index] not in taken:
            chosen[rows[index]] = columns[index]
            taken.add(columns[index])
    return np.array(sorted(chosen.items()), np.int64).reshape(-1, 2)


def _is_open(scores: np.ndarray, wanted: np.ndarray, got: np.ndarray, tolerance: float, exact: bool) -> np.ndarray:
    """Whether rounding may have decided on each of these boxes."""
    is_cut = len(wanted) == len(got) >= _LONG or (not exact and min(len(wanted), len(got)) >= _LONG)
    at_the_cut = is_cut & (abs(scores - wanted.min(initial=np.inf)) <= tolerance)
    equals = (abs(scores[:, None] - wanted) <= tolerance).sum(1)
    return at_the_cut | (exact & (equals > 1) & (len(got) > 0))


def paired_rows(
    group: Detections, pairing: Pairing, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Both sides with only the rows that are pairs."""
    sides = list(expected), list(actual)
    for side, rows in zip(sides, torch.from_numpy(pairing.pairs).T, strict=True):
        batch = side[group.boxes].dim() - 2
        for index in group.members:
            side[index] = side[index].flatten(0, batch)[rows][(None,) * batch]
    return sides


def in_model_order(
    group: Detections, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor], exact: bool
) -> list[torch.Tensor]:
    """``actual`` with each box in its partner's row, or as it is if an exact program has found others."""
    pairing, result = pair(group, expected, actual, exact), list(actual)
    if not exact or not pairing.wrong:
        batch, (rows, own) = expected[group.boxes].dim() - 2, torch.from_numpy(pairing.pairs).T
        for index in group.members:
            flat = expected[index].flatten(0, batch).index_copy(0, rows, actual[index].flatten(0, batch)[own])
            result[index] = flat.reshape(expected[index].shape)
    return result


def can_pair(group: Detections, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]) -> bool:
    """Whether the two differ in nothing but their number of boxes."""
    axis = expected[group.boxes].dim() - 2

    def form(side: Sequence[torch.Tensor]) -> list[object]:
        members = [side[index] for index in group.members]
        return [(x.dtype, x.shape[:axis], x.shape[axis + 1 :]) for x in members] + [
            len({x.shape[axis] for x in members})
        ]

    return form(expected) == form(actual) and form(expected)[-1] == 1
