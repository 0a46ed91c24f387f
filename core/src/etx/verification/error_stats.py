"""Compute the error statistics of an output against its reference output."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

import torch

from etx.sqnr import decibels

# A value of this magnitude or more counts as infinite, like the most negative float in a mask.
HUGE = 1e30
# The values of a mask are at least 2^6, and 2^5 times as large as all the other values. With fewer than 16 other values
# such a gap could be chance, so the gap must then be 2^9.
_MASK_EXPONENT, _GAP, _SURE_GAP, _MIN_OTHERS = 6, 5, 9, 16


@dataclass(frozen=True)
class ErrorStats:
    """The sums of signal, error and agreement for one output, over any number of samples."""

    signal: float = 0.0
    noise: float = 0.0
    elements: int = 0
    max_error: float = 0.0
    agreed: int = 0
    decisions: int = 0
    # For rows that an aligner pairs: the number that count as decisions, and the number that a tie left unpaired.
    rows: int = 0
    tied: int = 0

    def __add__(self, other: ErrorStats) -> ErrorStats:
        sums = {field.name: getattr(self, field.name) + getattr(other, field.name) for field in fields(self)}
        sums["max_error"] = max(self.max_error, other.max_error)
        return ErrorStats(**sums)

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal, self.noise)

    def sqnr_db_among(self, others: ErrorStats) -> float:
        """Return the SQNR with a signal at least as strong as in ``others``, since a chance zero is not a fault."""
        return decibels(max(self.signal, others.rms**2 * self.elements), self.noise)

    @property
    def rms(self) -> float:
        return math.sqrt(self.signal / self.elements) if self.elements else 0.0

    @property
    def rms_error(self) -> float:
        return math.sqrt(self.noise / self.elements) if self.elements else 0.0

    @property
    def agreement(self) -> float | None:
        return self.agreed / self.decisions if self.decisions else None


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def masked_elements(wanted: torch.Tensor) -> torch.Tensor | None:
    """Return which elements are far larger than all the others, as those of a mask are, or None if none is.

    If such elements counted as signal, they would hide any error in the rest.
    """
    if not wanted.numel():
        return None
    # A gap among all values also shows in a subsample, and most outputs have no gap, so try a subsample first.
    few = torch.cat([wanted.flatten()[:: wanted.numel() // 4096 + 1], torch.stack(wanted.aminmax())])
    if (few.abs() < HUGE).all() and not _mask_threshold(torch.cat([few.abs(), few.new_ones(_MIN_OTHERS) * 1e-30])):
        return None
    sizes = wanted.abs()
    return (sizes >= edge) & (sizes < HUGE) if (edge := _mask_threshold(sizes)) else None


def _mask_threshold(sizes: torch.Tensor) -> float | None:
    """Return the lowest power of two that separates mask values from the other ``sizes``, or None."""
    exponents = sizes[(sizes > 0) & (sizes < HUGE)].frexp().exponent
    below, previous = 0, int(exponents.min()) if exponents.numel() else 0
    for exponent, count in enumerate((exponents - previous).bincount().tolist(), previous):
        if count:
            if exponent > _MASK_EXPONENT and exponent - previous > (_GAP if below >= _MIN_OTHERS else _SURE_GAP):
                return 2.0 ** (exponent - 1)
            below, previous = below + count, exponent
    return None


def compare(expected: torch.Tensor, actual: torch.Tensor, class_axis: int | None = None) -> ErrorStats:
    """Compare two tensors of the same shape. Each integer or boolean is a decision, which agrees or does not.

    Infinities and NaN must match. Masked elements are left out of the sums, because ``Parts`` judges them separately.
    """
    if not (expected.is_floating_point() or expected.is_complex()):
        return ErrorStats(agreed=int((expected == actual).sum()), decisions=expected.numel())
    wanted, got = as_real(expected), as_real(actual)
    if not wanted.numel():
        return ErrorStats()
    agreed = decisions = 0
    if class_axis is not None:
        # Where the model itself has a tie, either class is right.
        chosen = wanted.gather(class_axis, got.argmax(class_axis, keepdim=True))
        agreed, decisions = int((chosen >= wanted.amax(class_axis, keepdim=True)).sum()), chosen.numel()
    error, elements, masked = (got - wanted).abs_(), wanted.numel(), masked_elements(wanted)
    if not (ordinary := wanted.abs() < HUGE).all():
        same_kind = (wanted.isnan() & got.isnan()) | ((got.abs() >= HUGE) & (got.sign() == wanted.sign()))
        error = torch.where(ordinary, error, torch.where(same_kind, 0.0, math.inf))
        wanted, elements = wanted[ordinary], int((~wanted.isnan()).sum())
    largest = float(error.nan_to_num_(math.inf, math.inf).max())
    if masked is not None:
        wanted, error = wanted.flatten()[~masked[ordinary]], error[~masked]
        elements -= int(masked.sum())
    return ErrorStats(float(wanted.square().sum()), float(error.square_().sum()), elements, largest, agreed, decisions)


def without_padding(
    expected: torch.Tensor, actual: torch.Tensor, class_axis: int | None, real: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, int | None]:
    """Return the arguments for ``compare`` without padding. ``real`` covers the first axes, and is false at padding."""
    if real is None:
        return expected, actual, class_axis
    if expected.dim() == real.dim() and class_axis is not None:  # The positions are the classes, as for a span.
        return expected.masked_fill(~real, -math.inf), actual.masked_fill(~real, -math.inf), class_axis
    return expected[real], actual[real], None if class_axis is None else -1
