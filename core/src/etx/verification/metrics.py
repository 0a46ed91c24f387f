"""The arithmetic of comparing outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

import torch

# What equal outputs score, and negated, what NaN scores: strict JSON has no infinity.
CEILING_DB = 200.0
# Masks fill with the most negative float. Counted as signal, such values would hide any error beside them.
_HUGE = 1e30


@dataclass(frozen=True)
class ErrorStats:
    """Sums over one output of any number of samples."""

    signal: float = 0.0
    noise: float = 0.0
    elements: int = 0
    max_error: float = 0.0
    agreed: int = 0
    decisions: int = 0

    def __add__(self, other: ErrorStats) -> ErrorStats:
        sums = {field.name: getattr(self, field.name) + getattr(other, field.name) for field in fields(self)}
        sums["max_error"] = max(self.max_error, other.max_error)
        return ErrorStats(**sums)

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal, self.noise)

    def sqnr_db_among(self, others: ErrorStats) -> float:
        """The SQNR, unless this signal is weaker than that of ``others``: a chance zero is no fault."""
        usual = others.signal / others.elements * self.elements if others.elements else 0.0
        return decibels(max(self.signal, usual), self.noise)

    @property
    def agreement(self) -> float | None:
        return self.agreed / self.decisions if self.decisions else None


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return CEILING_DB
    if signal == 0 or math.isinf(noise):
        return -CEILING_DB
    return max(-CEILING_DB, min(CEILING_DB, 10 * math.log10(signal / noise)))


def compare(expected: torch.Tensor, actual: torch.Tensor, class_axis: int | None = None) -> ErrorStats:
    """Compare two tensors of one shape. Integers and booleans are decisions: each agrees or does not."""
    if expected.is_complex():
        expected, actual = torch.view_as_real(expected), torch.view_as_real(actual)
    if not expected.is_floating_point():
        return ErrorStats(agreed=int((expected == actual).sum()), decisions=expected.numel())
    wanted, got = expected.double(), actual.double()
    ordinary = wanted.abs() < _HUGE
    same_kind = (wanted.isnan() & got.isnan()) | ((got.abs() >= _HUGE) & (got.sign() == wanted.sign()))
    error = torch.where(ordinary, (got - wanted).abs(), torch.where(same_kind, 0.0, math.inf)).nan_to_num(
        math.inf, math.inf
    )
    agreed = decisions = 0
    if class_axis is not None and wanted.numel():
        # Where the model itself has a tie, either class is right.
        chosen = wanted.gather(class_axis, got.argmax(class_axis, keepdim=True))
        agreed, decisions = int((chosen >= wanted.amax(class_axis, keepdim=True)).sum()), chosen.numel()
    return ErrorStats(
        signal=float(wanted[ordinary].square().sum()),
        noise=float(error.square().sum()),
        elements=int((~wanted.isnan()).sum()),
        max_error=float(error.max()) if error.numel() else 0.0,
        agreed=agreed,
        decisions=decisions,
    )


def without_padding(
    expected: torch.Tensor, actual: torch.Tensor, class_axis: int | None, mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, int | None]:
    """The arguments of ``compare``, without the positions at which ``mask`` is 0."""
    if mask is None or expected.shape[: mask.dim()] != mask.shape:
        return expected, actual, class_axis
    if (
        expected.dim() == mask.dim() and class_axis is not None
    ):  # The positions are the classes, as in an answer's span.
        return expected.masked_fill(mask == 0, -math.inf), actual.masked_fill(mask == 0, -math.inf), class_axis
    return expected[mask != 0], actual[mask != 0], None if class_axis is None else -1
