"""Find the figures in a measurement that are under their floors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from etx.data.samples import Sample
from etx.job.method import Method
from etx.job.request import Floors
from etx.program.signature import TensorSpec
from etx.verification import alignment
from etx.verification.error_stats import ErrorStats
from etx.verification.floors import (
    AGREEMENT_FLOOR,
    FLOAT_FLOOR_DB,
    QUANTIZED_FLOOR_DB,
    floor_for_probes,
)
from etx.verification.measure import Measurement, is_exact, score
from etx.verification.parts import MASKED, Part

# A part may be the small difference of large values, so its floor is at most this unless the user asks for more.
_PART_FLOOR_DB = 40.0
# An output with only a few distinct values cannot reach this SQNR, unless the model's values cluster as much.
_COLLAPSE_FLOOR_DB = 15.0
# An output that is zero up to rounding has no meaningful SQNR, so it gets this absolute tolerance.
ZERO_TOLERANCE = 1e-5
# Integers and paired rows have no SQNR to fail on, so this floor applies even with too few samples for the usual one.
_MIN_AGREEMENT = 0.5
# If a graph is at most this much better than the program, the graph counts as having the same loss.
_SAME_LOSS_DB = 10.0

# A test takes the statistics of the outputs and of their parts, and returns a description of the problem or None.
Test = Callable[[Sequence[ErrorStats], Sequence[Sequence[Part]]], str | None]


@dataclass(frozen=True)
class MissedFloor:
    """A floor that the program missed, with the means to find the step that is at fault.

    A graph has the same problem if it fails ``test`` on the last of ``calls``. Unless ``only_last`` is set, it also has
    the problem if it fails on all the calls together.
    """

    problem: str
    calls: Sequence[Sample]
    test: Test
    only_last: bool = False
    is_one_sample: bool = False


def low_sqnr(measured: Measurement, floors: Floors, zeros: Collection[int]) -> MissedFloor | None:
    """Return the missed SQNR floor of all samples together, of a probe, or of one sample, or None if all pass."""
    method = measured.method
    test = _sqnr_test(method, floors, zeros)
    if problem := test(measured.totals, measured.parts):
        return MissedFloor(f"{problem} {_describe_samples(measured)}", measured.up_to_worst, test)
    test = _sqnr_test(method, floors, zeros, measured)
    for calls, found in measured.probes:
        if problem := test(found.whole, found.parts):
            return MissedFloor(f"{problem} on {calls[-1].label}", calls, test, only_last=True)
    return _weak_sample(measured, min(floor_for_probes(method, floors), QUANTIZED_FLOOR_DB), zeros)


def _weak_sample(measured: Measurement, floor: float, zeros: Collection[int]) -> MissedFloor | None:
    """Return the miss of any one sample that is under ``floor`` once the samples' mean is removed, or None."""
    method = measured.method
    weak = [item for item in measured.each.weakest_first if item.sqnr_db < floor and item.series.output not in zeros]
    if not weak:
        return None
    shown = next((item for item in weak if item.sample < len(measured.kept)), None)
    calls = measured.kept[0 if method.state else shown.sample : shown.sample + 1] if shown else measured.up_to_worst
    _, sample, (output, column) = shown or weak[0]
    name = method.signature.outputs[output].name + ("" if column is None else f", in column {column}")
    problem = f"{name}, without the mean that all samples share, is under the floor of {floor:g} dB"
    problem += f" in {len({item.sample for item in weak})} of {measured.samples} {measured.data} samples"
    problem += f", and has {shown.sqnr_db:.1f} dB in {calls[-1].label}" if shown else ""
    test = under(max(measured.each.stats[sample][output].sqnr_db + _SAME_LOSS_DB, FLOAT_FLOOR_DB))
    return MissedFloor(problem, calls, test, only_last=True, is_one_sample=True)


def low_agreement(measured: Measurement, floors: Floors) -> MissedFloor | None:
    """Return the floor on agreement that an output has missed, or None.

    The user's floor applies to all decisions. The default floor leaves out near ties, and forgives one wrong decision.
    """
    clear = measured.each.clear_decisions
    for index, (spec, stats) in enumerate(zip(measured.method.signature.outputs, measured.totals, strict=True)):
        what, given = alignment.row_name(measured.method) if stats.rows else "predictions", floors.min_agreement
        usual = 0.0 if stats.elements and not stats.rows else _MIN_AGREEMENT
        checks = [(stats, usual if given is None else given, what)]
        if index in clear and clear[index].decisions - clear[index].agreed > 1:
            which = what if clear[index] == stats else "the predictions that are no near tie"
            checks.append((clear[index], min(AGREEMENT_FLOOR, 1 if given is None else given), which))
        for found, floor, which in checks:
            if found.agreement is not None and found.agreement < floor:
                problem = f"{spec.name} agrees with the float model on {found.agreement:.1%} of {which}"
                problem += f" (floor {floor:.1%}) {_describe_samples(measured)}"
                return MissedFloor(
                    problem, measured.up_to_worst, under(max(FLOAT_FLOOR_DB, score(stats) + _SAME_LOSS_DB))
                )
    return None


def _describe_samples(measured: Measurement) -> str:
    where = "the example" if measured.data == "example" else f"{measured.samples} {measured.data} samples"
    return f"on {where}, worst on {measured.up_to_worst[-1].label}" if measured.samples > 1 else f"on {where}"


def _sqnr_test(method: Method, floors: Floors, zeros: Collection[int], samples: Measurement | None = None) -> Test:
    """Return the SQNR test. With ``samples``, it tests a probe, whose signal counts as no weaker than theirs."""
    lowest = floor_for_probes(method, floors)
    floor = lowest if samples or floors.min_sqnr is None else floors.min_sqnr
    least = min(lowest, _PART_FLOOR_DB)

    def of_float(index: int, spec: TensorSpec, whole: ErrorStats, parts: Sequence[Part]) -> Iterator[str | None]:
        """Yield a float output's problems. Parts that the whole would hide come first, so that they get named."""
        usual = {part.name: part.stats for part in samples.parts[index]} if samples else {}
        # A probe is one sample, in which a part can be weak by chance.
        judged = [part for part in parts if not samples or (part.name in usual and not part.values)]
        for part in (part for part in judged if part.is_hidden):
            yield _collapse_problem(spec, part, lowest)
            yield _sqnr_problem(named(spec, part), part.stats, usual.get(part.name), floor if floor > lowest else least)
        name = f"{spec.name}, without {MASKED}," if any(part.name == MASKED for part in parts) else spec.name
        yield _sqnr_problem(name, whole, samples and samples.totals[index], floor)
        for part in judged:
            yield _sqnr_problem(named(spec, part), part.stats, usual.get(part.name), least)

    def test(wholes: Sequence[ErrorStats], parts: Sequence[Sequence[Part]]) -> str | None:
        for index, (spec, stats) in enumerate(zip(method.signature.outputs, wholes, strict=True)):
            if index in zeros and stats.max_error <= ZERO_TOLERANCE:
                continue
            if (
                stats.rows
                and stats.agreed < stats.decisions
                and is_exact(method, floors)
                and floors.min_agreement is None
            ):
                wrong, rows = stats.decisions - stats.agreed, alignment.row_name(method)
                return f"{spec.name} differs in {wrong} of {stats.decisions} {rows}"
            if "float" in spec.dtype or "complex" in spec.dtype:
                if problem := next(filter(None, of_float(index, spec, stats, parts[index])), None):
                    return problem
            # Integer outputs of a quantized program flip at near ties, so only their overall agreement is judged.
            elif not method.is_quantized and floors.min_agreement is None and stats.agreed < stats.decisions:
                return f"{spec.name} differs in {stats.decisions - stats.agreed} of {stats.decisions} values"
        return None

    return test


def named(spec: TensorSpec, part: Part) -> str:
    """Return how a message refers to a part of an output."""
    return f"{spec.name}, in {part.name}," if part.name else f"{spec.name}, without its offset,"


def _sqnr_problem(name: str, stats: ErrorStats, usual: Any, floor: float) -> str | None:
    sqnr = stats.sqnr_db_among(usual) if usual else stats.sqnr_db
    if sqnr >= floor:
        return None
    if stats.max_error == float("inf"):
        return f"{name} has NaN or Inf where the model has not, or the reverse"
    return f"{name} has an SQNR of {sqnr:.1f} dB (floor {floor:g} dB, largest error {stats.max_error:.3g})"


def _collapse_problem(spec: TensorSpec, part: Part, floor: float) -> str | None:
    """Describe a part that has collapsed to a few values, or return None. A lowered ``floor`` lowers this bar too."""
    if part.values is None or part.stats.sqnr_db >= _COLLAPSE_FLOOR_DB + min(floor - QUANTIZED_FLOOR_DB, 0):
        return None
    name = named(spec, part) if part.name else spec.name
    return f"{name} has collapsed to {part.values} value{'s' * (part.values > 1)} where the model has many"


def under(floor: float) -> Test:
    """Return a test that fails if the score of any output is under ``floor``."""
    return lambda wholes, _: "under the floor" if min(map(score, wholes)) < floor else None
