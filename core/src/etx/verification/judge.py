"""Judge a measurement against its floors, and raise an error or warn if it falls short."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from etx.data.samples import Sample
from etx.errors import UnavailableError, VerificationError
from etx.job.method import Method
from etx.job.request import Floors
from etx.program.signature import TensorSpec
from etx.spec.context import Context
from etx.verification import alignment, blame
from etx.verification.conditioning import float64_arithmetic, other_rounding
from etx.verification.error_stats import ErrorStats, compare
from etx.verification.expectation import Start
from etx.verification.floors import (
    AGREEMENT_FLOOR,
    QUANTIZED_FLOOR_DB,
    WARNING_AGREEMENT,
    WARNING_DB,
    floor_for_probes,
)
from etx.verification.measure import ErrorTotals, Measurement
from etx.verification.missed_floors import ZERO_TOLERANCE, MissedFloor, low_agreement, low_sqnr, named, under

# A backend rounds differently from PyTorch. Its SQNR should still be within the margin of the quantized graph's, or
# else above the safe level.
_LOWERING_MARGIN_DB, _LOWERING_SAFE_DB = 10.0, 30.0
# With fewer elements than this, a gap as large as the margin can be chance.
_LOWERING_ELEMENTS = 64
# The search for the layers that cause a loss uses this many of the first samples, and this many of the weakest.
_FIRST_SHOWN, _WEAKEST_SHOWN = 14, 2


def judge(measured: Measurement, floors: Floors, context: Context) -> None:
    """Raise an error if the measurement misses a floor or compared nothing, and warn if its accuracy is low."""
    method = measured.method
    if all(not (stats.elements or stats.decisions or stats.noise) for stats in measured.totals):
        if any(stats.tied for stats in measured.totals):
            raise UnavailableError(
                "The model's scores are all but equal, as with random weights, so none of its "
                f"{alignment.row_name(method)} could be compared.",
                "Verify with trained weights, on real inputs.",
                code="cannot-verify",
            )
        raise VerificationError(
            f"The float model gives only NaN or empty outputs on the {measured.data} data, so nothing can be compared.",
            "Verify on real inputs, with --eval or evaluation=.",
            code="cannot-verify",
        )
    zeros = _near_zero_outputs(measured, floors, context)
    miss = low_sqnr(measured, floors, zeros) or low_agreement(measured, floors)
    if not miss or miss.is_one_sample:  # Report a backend's fault before the loss that it causes in one sample.
        _judge_lowering(measured, floors, context)
    if miss:
        error = _failure(method, floors, miss)
        raise _with_remedies(error, measured, floors, zeros, miss) if error.is_quantization_loss else error
    for spec, (stats, parts) in zip(method.signature.outputs, measured.outputs(), strict=True):
        _warn_of_agreement(spec, stats, alignment.row_name(method), context)
        judged = [(spec.name, stats), *((named(spec, part), part.stats) for part in parts if part.is_hidden)]
        name, worst = min(judged, key=lambda item: item[1].sqnr_db)
        if method.is_quantized and worst.sqnr_db < WARNING_DB:
            context.warn(
                f"{name} has an SQNR of only {worst.sqnr_db:.1f} dB. Check the model on its real task.",
                code="low-accuracy",
            )
    if floors.min_agreement and not any(stats.decisions for stats in measured.totals):
        raise VerificationError(
            "A floor on agreement was set, but no output has classes.", "Set a floor on SQNR.", code="cannot-verify"
        )


def _with_remedies(
    error: VerificationError, measured: Measurement, floors: Floors, zeros: Collection[int], miss: MissedFloor
) -> VerificationError:
    """Add to ``error`` the flags with which the program would pass. A missed default floor is noted for mending."""
    flags = []
    if low_sqnr(measured, floors, zeros):
        lower = range(math.ceil(floors.min_sqnr or QUANTIZED_FLOOR_DB) - 1, -100, -1)
        found = next((n for n in lower if not low_sqnr(measured, replace(floors, min_sqnr=n), zeros)), None)
        flags.append(None if found is None else f"--min-sqnr {found}")
    if low_agreement(measured, floors):
        shares = (n / 100 for n in range(99, -1, -1))
        share = next(n for n in shares if not low_agreement(measured, replace(floors, min_agreement=n)))
        flags.append(f"--min-agreement {share:g}")
    if all(flags):
        error.remedy = f"{blame.MORE_PRECISION} To accept this loss, give {' '.join(map(str, flags))}."
        error.args = (error.cause, error.remedy)
    usual = replace(floors, min_sqnr=floor_for_probes(measured.method, floors), min_agreement=None)
    is_lowered = floors.min_agreement is not None and floors.min_agreement < AGREEMENT_FLOOR
    if low_sqnr(measured, usual, zeros) or (not is_lowered and low_agreement(measured, usual)):
        error._missed = measured.method.name, _samples_for_mending(measured, miss)
    return error


def _samples_for_mending(measured: Measurement, miss: MissedFloor) -> Sequence[Sample]:
    """Return the samples on which to look for the cause of a loss. For a model with state, they stay in order."""
    first = measured.kept[:_FIRST_SHOWN]
    if measured.method.state:
        return max(miss.calls, first, key=len)
    weakest = dict.fromkeys(item.sample for item in measured.each.weakest_first if item.sample < len(measured.kept))
    shown = [*first, *(measured.kept[number] for number in list(weakest)[:_WEAKEST_SHOWN]), miss.calls[-1]]
    return list({id(sample): sample for sample in shown}.values())


def _near_zero_outputs(measured: Measurement, floors: Floors, context: Context) -> list[int]:
    """Return the outputs that are zero up to rounding in the model too, such as the mean of centred values."""
    method = measured.method
    tiny = [
        index
        for index, stats in enumerate(measured.totals)
        if stats.elements and stats.sqnr_db < WARNING_DB and stats.max_error <= ZERO_TOLERANCE
    ]
    if not tiny or floors.min_sqnr is not None:
        return []
    usual = method.reference()(measured.first.tensors)
    others = [way(method.reference())(measured.first.tensors) for way in (other_rounding(0), float64_arithmetic())]
    found = [n for n in tiny if any(compare(usual[n], other[n], None).sqnr_db < QUANTIZED_FLOOR_DB for other in others)]
    for name in (method.signature.outputs[index].name for index in found):
        context.warn(f"{name} is 0 but for rounding, in the model too. Verify on other inputs.", code="low-accuracy")
    return found


def _warn_of_agreement(spec: TensorSpec, stats: ErrorStats, rows: str, context: Context) -> None:
    if stats.tied > stats.agreed:
        context.warn(
            f"Most scores are all but equal, so only {stats.agreed} of {stats.decisions + stats.tied} {rows} in "
            f"{spec.name} could be compared. Verify with trained weights, on real inputs.",
            code="tied-scores",
        )
    if stats.agreement is not None and stats.agreement < WARNING_AGREEMENT:
        what = rows if stats.rows else "predictions"
        found = f"{spec.name} agrees with the float model on {stats.agreement:.1%} of {what}"
        context.warn(f"{found}. Check the model on its real task.", code="low-accuracy")


def _judge_lowering(measured: Measurement, floors: Floors, context: Context) -> None:
    """Raise or warn if the program is much less accurate than the quantized graph is in PyTorch."""
    method = measured.method
    for spec, simulated, real in zip(
        method.signature.outputs, measured.simulated, measured.beside_simulated, strict=True
    ):
        expected = min(simulated.sqnr_db - _LOWERING_MARGIN_DB, _LOWERING_SAFE_DB)
        if real.elements >= _LOWERING_ELEMENTS and real.sqnr_db < expected:
            problem = f"{spec.name} has an SQNR of {real.sqnr_db:.1f} dB, "
            problem += f"where the quantized graph has {simulated.sqnr_db:.1f} dB"
            if floors.min_sqnr is None and real.sqnr_db < WARNING_DB:
                raise _failure(method, floors, MissedFloor(problem, measured.up_to_worst, under(expected)))
            context.warn(f"{problem}: lowering lost accuracy.", code="lowering-loss")


def _failure(method: Method, floors: Floors, miss: MissedFloor) -> VerificationError:
    calls, test, only_last = miss.calls, miss.test, miss.only_last

    def is_wrong(start: Start) -> bool:
        reference, graph, together = method.reference(), start(), ErrorTotals(method, floors)
        for call in calls:
            results = reference(call.tensors), graph(call.tensors)
            together.add(call, *results)
        alone = ErrorTotals(method, floors)
        alone.add(calls[-1], *results)
        return any(test(totals.whole, totals.parts) for totals in ([alone] if only_last else [alone, together]))

    return blame.failure(method, miss.problem, calls if method.state else calls[-1:], is_wrong)
