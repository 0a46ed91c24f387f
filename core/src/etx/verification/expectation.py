"""Check a probe's outputs element by element. An SQNR would not do, because one large value hides all the others."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from etx.data.samples import Sample
from etx.errors import EtxError, boundary
from etx.job.method import Function, Method
from etx.sqnr import decibels
from etx.verification import alignment
from etx.verification.conditioning import float64_arithmetic, other_rounding
from etx.verification.error_stats import HUGE, as_real
from etx.verification.output_layout import OutputLayout, layouts_of

# An element's error may be this many times the change that other rounding causes in the model, over this many trials.
_MARGIN, _TRIALS = 8, 6
# A program passes if its whole output is within this many decibels of the model's own under other rounding.
_AS_GOOD_DB = 10.0
# The relative error of one element is capped at this value.
_MAX_RELATIVE_ERROR = 10.0

# Calling a ``Start`` returns a model, a graph or a program as a function, in its initial state.
Start = Callable[[], Function]
Results = list[Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Expectation:
    """The reference that a probe's outputs are compared with, and the tolerances of that comparison.

    - ``floor_db`` applies to errors relative to an element's magnitude plus the typical magnitude of its output.
    - ``least_sizes`` has a lower bound on that typical magnitude for each output.
    - ``usual_errors`` has an absolute error for each output, up to which a difference is ignored.
    - ``rounding`` is the relative error of intermediate values, if that is more than a few ULPs.
    - ``alternatives`` are further references. A program may be anywhere between them and the first.
    """

    name: str
    reference: Start
    floor_db: float
    least_sizes: Sequence[float]
    usual_errors: Sequence[float]
    rounding: float = 0.0
    alternatives: Sequence[Start] = ()


def run_calls(start: Start, calls: Sequence[Sample]) -> Results | None:
    """Make the calls in order from the initial state, and return their outputs, or None if one call fails."""
    try:
        with boundary("A probe was refused"):
            function = start()
            return [function(call.tensors) for call in calls]
    except EtxError:
        return None


class ExpectedResults:
    """The reference outputs of ``calls``, made in order from the initial state, with a tolerance for each element."""

    def __init__(self, method: Method, expectation: Expectation, calls: Sequence[Sample], results: Results) -> None:
        self._method, self._expectation, self._calls = method, expectation, calls
        self._results = results
        self._outputs = [
            [
                _Output(*column)
                for column in zip(
                    outputs,
                    layouts_of(method, call.tensors, outputs),
                    expectation.least_sizes,
                    expectation.usual_errors,
                    strict=True,
                )
            ]
            for call, outputs in zip(calls, results, strict=True)
        ]
        self._trials = list(expectation.alternatives)
        ways: list[Any] = [functools.partial(other_rounding, trial, expectation.rounding) for trial in range(_TRIALS)]
        self._trials += [self._reference_with(way) for way in (*ways[:2], float64_arithmetic, *ways[2:])]

    def fault(self, results: Results) -> tuple[int, str] | None:
        """Return the index and description of the first wrong call, or None. Rounding trials run only if needed."""
        results = self._align(results)
        while (found := self._first_fault(results)) and self._trials:
            other = self._align(run_calls(self._trials.pop(0), self._calls) or [])
            for number, outputs in enumerate(self._outputs):
                for index, output in enumerate(outputs):
                    output.allow(other[number][index] if other else None)
        return found

    def _align(self, results: Results) -> Results:
        pairs = zip(self._results, results, strict=False)
        return [alignment.align(self._method, wanted, got, not self._expectation.rounding) for wanted, got in pairs]

    def _reference_with(self, arithmetic: Callable[[], AbstractContextManager[None]]) -> Start:
        def start() -> Function:
            function = self._expectation.reference()

            def run(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
                with arithmetic():
                    return function(inputs)

            return run

        return start

    def _first_fault(self, results: Results) -> tuple[int, str] | None:
        for number, (outputs, found) in enumerate(zip(self._outputs, results, strict=True)):
            for spec, output, got in zip(self._method.signature.outputs, outputs, found, strict=True):
                # Under coarse rounding, integer outputs flip at near ties, so they are not checked.
                if not self._expectation.rounding or "float" in spec.dtype:
                    if problem := output.fault(got, self._expectation):
                        return number, f"{spec.name}{problem}"
        return None


class _Output:
    def __init__(self, expected: torch.Tensor, layout: OutputLayout, least_size: float, usual_error: float) -> None:
        self._expected, self._wanted, self._pieces = expected, as_real(expected), layout.pieces
        self._counted = layout.counted(self._wanted) & (self._wanted.abs() < HUGE)
        self._allowed = torch.tensor(usual_error, dtype=torch.float64)
        self._is_float = expected.is_floating_point() or expected.is_complex()
        self._sizes = self._wanted.abs().add_(self._typical_size(least_size))
        # The lowest score that the model itself has had in a trial of other rounding.
        self._own_db = math.inf
        self._is_reproducible = True

    def _typical_size(self, least: float) -> torch.Tensor:
        """Return the typical magnitude for each element: the median of its piece, but no less than ``least``."""
        sizes, typical = self._wanted.abs(), torch.tensor(max(least, 1e-30), dtype=torch.float64)
        usable = self._counted & (sizes > 0)
        for members in [True] if self._pieces is None else (self._pieces == n for n in self._pieces.unique()):
            if (found := sizes[usable & members]).numel():
                median = found[:: len(found) // 4096 + 1].median()
                typical = torch.where(torch.as_tensor(members), typical.maximum(median), typical)
        return typical

    def allow(self, other: torch.Tensor | None) -> None:
        """Widen the tolerance so that ``other`` passes. None means that the model failed, so anything passes."""
        if other is None or other.shape != self._expected.shape:
            self._is_reproducible = False
            return
        error = self._error(other)
        self._allowed = self._allowed.maximum(error * _MARGIN)
        self._own_db = min(self._own_db, self._decibels(error))

    def fault(self, got: torch.Tensor, expectation: Expectation) -> str | None:
        if not self._is_reproducible:
            return None
        if (got.shape, got.dtype) != (self._expected.shape, self._expected.dtype):
            found, wanted = (f"{item.dtype} {list(item.shape)}" for item in (got, self._expected))
            return f" is {found}, where {expectation.name} has {wanted}"
        error = self._error(got)
        excess = torch.where(error > self._allowed, error, 0)
        is_unexplained = excess.isinf().any() or self._decibels(excess) < expectation.floor_db
        if not is_unexplained or self._decibels(error) >= self._own_db - _AS_GOOD_DB:
            return None
        relative = self._relative(excess)
        place = tuple(map(int, torch.unravel_index(relative.argmax(), relative.shape or (1,))))[: relative.dim()]
        piece = "" if self._pieces is None else f", in piece {int(self._pieces[place])},"
        found, wanted = (f"{float(as_real(item)[place]):.6g}" for item in (got, self._expected))
        return f"{list(place) if place else ''}{piece} is {found}, where {expectation.name} has {wanted}"

    def _error(self, other: torch.Tensor) -> torch.Tensor:
        error = (as_real(other) - self._wanted).abs_().nan_to_num_(math.inf, math.inf)
        return error.masked_fill_(~self._counted, 0)

    def _relative(self, error: torch.Tensor) -> torch.Tensor:
        relative = (error / self._sizes).nan_to_num_(0.0) if self._is_float else (error > 0).double()
        return relative.clamp_(max=_MAX_RELATIVE_ERROR)

    def _decibels(self, error: torch.Tensor) -> float:
        return decibels(float(self._counted.sum()), float(self._relative(error).square_().sum()))
