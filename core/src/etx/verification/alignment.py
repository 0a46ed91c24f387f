"""Apply a method's aligners, so that two right results of it can be compared value by value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from etx.errors import boundary
from etx.job.method import Method
from etx.spec.extensions import OutputAligner
from etx.verification.error_stats import ErrorStats

Outputs = Sequence[torch.Tensor]
_FAILED = "A plugin could not align the outputs"


def row_axes(method: Method) -> dict[int, int]:
    """For each output whose rows are paired with the model's, give the axis of those rows."""
    return {index: axis for aligner in method.aligners for index, axis in aligner.row_axes.items()}


def row_name(method: Method) -> str:
    return next((aligner.row_name for aligner in method.aligners if aligner.row_axes), OutputAligner.row_name)


def align(method: Method, expected: Outputs, actual: Outputs, is_exact: bool) -> Outputs:
    """Return ``actual``, arranged as ``expected`` is."""
    for aligner in _applicable(method, expected, actual):
        with boundary(_FAILED, code="plugin-failed"):
            actual = aligner.align(expected, actual, is_exact)
    return actual


def pair(
    method: Method, expected: Outputs, actual: Outputs, is_exact: bool
) -> tuple[Outputs, Outputs, list[ErrorStats]]:
    """Return both sides with only the rows that correspond, and for each output a count of its rows."""
    counts = [ErrorStats()] * len(method.signature.outputs)
    for aligner in _applicable(method, expected, actual):
        with boundary(_FAILED, code="plugin-failed"):
            found = aligner.pair(expected, actual, is_exact)
            expected, actual, total = found.expected, found.actual, found.paired + found.wrong
        for index in list(aligner.row_axes)[:1]:
            counts[index] = ErrorStats(agreed=found.paired, decisions=total, rows=total, tied=found.tied)
    return expected, actual, counts


def _applicable(method: Method, expected: Outputs, actual: Sequence[Any]) -> Sequence[OutputAligner]:
    """Outputs of a wrong number, type or shape are left as they are, for the comparison to report."""
    if not method.aligners or len(expected) != len(actual) or not all(map(torch.is_tensor, actual)):
        return ()
    varying = row_axes(method)
    fixed = (both for index, both in enumerate(zip(expected, actual, strict=True)) if index not in varying)
    return method.aligners if all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in fixed) else ()
