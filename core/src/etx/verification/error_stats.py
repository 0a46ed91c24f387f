"""The arithmetic of comparing outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

import torch

from etx.spec.decibels import decibels

# From here on, a value stands for infinity, as the most negative float does in a mask.
HUGE = 1e30
# A mask is at least 2^6, and stands 2^5 above all other values. Beside fewer than 16 others, that could be chance.
_LEAST_MASK, _GAP, _SURE_GAP, _FEWEST_OTHERS = 6, 5, 9, 16


@dataclass(frozen=True)
class ErrorStats:
    """Sums over one output of any number of samples."""

    signal: float = 0.0
    noise: float = 0.0
    elements: int = 0
    max_error: float = 0.0
    agreed: int = 0
    decisions: int = 0
    # Of the rows that an aligner pairs: how many count as decisions, and how many a tie has left without a partner.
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
        """The SQNR, unless this signal is weaker than that of ``others``: a chance zero is no fault."""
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


def masked_places(wanted: torch.Tensor) -> torch.Tensor | None:
    """The values that stand far above all others, as those of a mask do. As signal, they would hide any error."""
    if not wanted.numel():
        return None
    # A gap among all values is one among a few of them too, and most outputs have none.
    few = torch.cat([wanted.flatten()[:: wanted.numel() // 4096 + 1], torch.stack(wanted.aminmax())])
    if (few.abs() < HUGE).all() and not _gap_below(torch.cat([few.abs(), few.new_ones(_FEWEST_OTHERS) * 1e-30])):
        return None
    sizes = wanted.abs()
    return (sizes >= edge) & (sizes < HUGE) if (edge := _gap_below(sizes)) else None


def _gap_below(sizes: torch.Tensor) -> float | None:
    """The lowest power of two that has such a gap under it."""
    exponents = sizes[(sizes > 0) & (sizes < HUGE)].frexp().exponent
    below, previous = 0, int(exponents.min()) if exponents.numel() else 0
    for exponent, count in enumerate((exponents - previous).bincount().tolist(), previous):
        if count:
            if exponent > _LEAST_MASK and exponent - previous > (_GAP if below >= _FEWEST_OTHERS else _SURE_GAP):
                return 2.0 ** (exponent - 1)
            below, previous = below + count, exponent
    return None


def compare(expected: torch.Tensor, actual: torch.Tensor, class_axis: int | None = None) -> ErrorStats:
    """Compare two tensors of one shape. Integers and booleans are decisions: each agrees or does not.

    Infinities and NaN must match. Masked places are left out: they are judged apart, as a part of their own.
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
    error, elements, masked = (got - wanted).abs_(), wanted.numel(), masked_places(wanted)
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
    """The arguments of ``compare``, at the positions along the first axes at which ``real`` is true."""
    if real is None:
        return expected, actual, class_axis
    if expected.dim() == real.dim() and class_axis is not None:  # The positions are the classes, as in a span.
        return expected.masked_fill(~real, -math.inf), actual.masked_fill(~real, -math.inf), class_axis
    return expected[real], actual[real], None if class_axis is None else -1
