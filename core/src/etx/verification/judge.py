"""Hold a measurement to its floors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etx.data.samples import Sample
from etx.errors import UnavailableError, VerificationError
from etx.job.method import Method
from etx.job.request import Floors
from etx.program.signature import TensorSpec
from etx.spec.context import Context
from etx.verification import blame
from etx.verification.conditioning import other_rounding
from etx.verification.expectation import Start
from etx.verification.measure import Measurement, Totals, is_exact, score
from etx.verification.metrics import ErrorStats, compare
from etx.verification.parts import MASKED, Part

FLOAT_FLOOR_DB = 60.0
HALF_FLOOR_DB = 25.0
QUANTIZED_FLOOR_DB = 10.0
AGREEMENT_FLOOR = 0.8
WARNING_DB = 20.0
WARNING_AGREEMENT = 0.9
# A part may be the small difference of large values, so no more than this is asked of it unless the user does.
_PART_FLOOR_DB = 40.0
# A few values cannot follow a spread of many to this, unless the model's own lie in as many clusters.
_COLLAPSE_FLOOR_DB = 15.0
# A backend rounds differently from PyTorch, but stays near the quantized graph or else above this.
_LOWERING_MARGIN_DB, _LOWERING_SAFE_DB = 10.0, 30.0
# On fewer values than this, a gap of that size can be chance.
_LOWERING_ELEMENTS = 64
# An output that is 0 but for rounding has no SQNR to speak of, and is held to this error.
_ZERO_TOLERANCE = 1e-5
# With too few samples for the usual floor, integers and boxes have this one, since they have no SQNR to fail on.
_LEAST_AGREEMENT = 0.5
# The layers to blame for a loss are looked for on this many of the first samples, and of the weakest.
_FIRST_SHOWN, _WEAKEST_SHOWN = 14, 2

# What is wrong with the outputs and their parts, if anything.
Test = Callable[[Sequence[ErrorStats], Sequence[Sequence[Part]]], str | None]


@dataclass(frozen=True)
class _Miss:
    """A graph has the problem too if it fails ``test`` on the last of ``calls``, or unless ``only_last``, on all."""

    problem: str
    calls: Sequence[Sample]
    test: Test
    only_last: bool = False
    is_of_one: bool = False


def default_floor(method: Method, floors: Floors) -> float:
    if floors.recipe_sqnr is not None:
        return floors.recipe_sqnr
    if method.is_quantized:
        return QUANTIZED_FLOOR_DB
    return HALF_FLOOR_DB if method.is_half else FLOAT_FLOOR_DB


def floor_for_probes(method: Method, floors: Floors) -> float:
    """A probe is no real input, so a floor that the user raised does not apply to it."""
    usual = default_floor(method, floors)
    return usual if floors.min_sqnr is None else min(usual, floors.min_sqnr)


def judge(measured: Measurement, floors: Floors, context: Context) -> None:
    method = measured.method
    if all(not (stats.elements or stats.decisions or stats.noise) for stats in measured.totals):
        if any(stats.tied for stats in measured.totals):
            raise UnavailableError(
                "The model's scores are all but equal, as with random weights, so none of its boxes could be compared.",
                "Verify with trained weights, on real images.",
                code="cannot-verify",
            )
        raise VerificationError(
            f"The float model gives only NaN or empty outputs on the {measured.data} data, so nothing can be compared.",
            "Verify on real inputs, with --eval or evaluation=.",
            code="cannot-verify",
        )
    zeros = _rounded_zeros(measured, floors, context)
    miss = _low_sqnr(measured, floors, zeros) or _low_agreement(measured, floors)
    if not miss or miss.is_of_one:  # A fault of the backend is named before the loss that it causes in a sample.
        _judge_lowering(measured, floors, context)
    if miss:
        error = _failure(method, floors, miss)
        raise _with_remedies(error, measured, floors, zeros, miss) if error.is_quantization_loss else error
    for spec, (stats, parts) in zip(method.signature.outputs, measured.outputs(), strict=True):
        _warn_of_agreement(spec, stats, context)
        named = [(spec.name, stats), *((_named(spec, part), part.stats) for part in parts if part.is_hidden)]
        name, worst = min(named, key=lambda item: item[1].sqnr_db)
        if method.is_quantized and worst.sqnr_db < WARNING_DB:
            context.warn(
                f"{name} has an SQNR of only {worst.sqnr_db:.1f} dB. Check the model on its real task.",
                code="low-accuracy",
            )
    if floors.min_agreement is not None and not any(stats.decisions for stats in measured.totals):
        raise VerificationError(
            "A floor on agreement was set, but no output has classes.", "Set a floor on SQNR.", code="cannot-verify"
        )


def _on_samples(measured: Measurement) -> str:
    where = "the example" if measured.data == "example" else f"{measured.samples} {measured.data} samples"
    return f"on {where}, worst on {measured.up_to_worst[-1].label}" if measured.samples > 1 else f"on {where}"


def _low_sqnr(measured: Measurement, floors: Floors, zeros: Collection[int]) -> _Miss | None:
    """Of all samples together, of a probe, or of one sample."""
    method = measured.method
    test = _test(method, floors, zeros)
    if problem := test(measured.totals, measured.parts):
        return _Miss(f"{problem} {_on_samples(measured)}", measured.up_to_worst, test)
    test = _test(method, floors, zeros, measured)
    for calls, found in measured.probes:
        if problem := test(found.whole, found.parts):
            return _Miss(f"{problem} on {calls[-1].label}", calls, test, only_last=True)
    floor = min(floor_for_probes(method, floors), QUANTIZED_FLOOR_DB)
    weak = [item for item in measured.each.by_weakness if item.sqnr_db < floor and item.output not in zeros]
    if not weak:
        return None
    shown = next((item for item in weak if item.sample < len(measured.kept)), None)
    calls = measured.kept[0 if method.state else shown.sample : shown.sample + 1] if shown else measured.up_to_worst
    stats = measured.each.stats[(shown or weak[0]).sample][(shown or weak[0]).output]
    problem = (
        f"{method.signature.outputs[weak[0].output].name}, without the mean that all samples share, is under the floor "
        f"of {floor:g} dB in {len({item.sample for item in weak})} of {measured.samples} {measured.data} samples"
        + (f", and has {shown.sqnr_db:.1f} dB in {calls[-1].label}" if shown else "")
    )
    return _Miss(problem, calls, _under(max(stats.sqnr_db + _LOWERING_MARGIN_DB, FLOAT_FLOOR_DB)), True, True)


def _low_agreement(measured: Measurement, floors: Floors) -> _Miss | None:
    """The user's floor is for all decisions. The default one leaves out near ties, and forgives one decision."""
    clear = measured.each.clear_decisions
    for index, (spec, stats) in enumerate(zip(measured.method.signature.outputs, measured.totals, strict=True)):
        what, given = "boxes" if stats.boxes else "predictions", floors.min_agreement
        usual = 0.0 if stats.elements and not stats.boxes else _LEAST_AGREEMENT
        checks = [(stats, usual if given is None else given, what)]
        if index in clear and clear[index].decisions - clear[index].agreed > 1:
            which = what if clear[index] == stats else "the predictions that are no near tie"
            checks.append((clear[index], min(AGREEMENT_FLOOR, 1 if given is None else given), which))
        for found, floor, which in checks:
            if found.agreement is not None and found.agreement < floor:
                problem = f"{spec.name} agrees with the float model on {found.agreement:.1%} of {which}"
                problem += f" (floor {floor:.1%}) {_on_samples(measured)}"
                return _Miss(problem, measured.up_to_worst, _under(max(FLOAT_FLOOR_DB, score(stats) + 10)))
    return None


def _with_remedies(
    error: VerificationError, measured: Measurement, floors: Floors, zeros: Collection[int], miss: _Miss
) -> VerificationError:
    """The flags with which this program passes. If it has missed a default floor, the export may yet mend it."""
    flags = []
    if _low_sqnr(measured, floors, zeros):
        lower = range(math.ceil(floors.min_sqnr or QUANTIZED_FLOOR_DB) - 1, -100, -1)
        found = next((n for n in lower if not _low_sqnr(measured, replace(floors, min_sqnr=n), zeros)), None)
        flags.append(None if found is None else f"--min-sqnr {found}")
    if _low_agreement(measured, floors):
        shares = (n / 100 for n in range(99, -1, -1))
        share = next(n for n in shares if not _low_agreement(measured, replace(floors, min_agreement=n)))
        flags.append(f"--min-agreement {share:g}")
    if all(flags):
        error.remedy = f"{blame.MORE_PRECISION} To accept this loss, give {' '.join(map(str, flags))}."
        error.args = (error.cause, error.remedy)
    usual = replace(floors, min_sqnr=floor_for_probes(measured.method, floors))
    if floors.min_agreement is not None:
        usual = replace(usual, min_agreement=None if floors.min_agreement > AGREEMENT_FLOOR else floors.min_agreement)
    if _low_sqnr(measured, usual, zeros) or (usual.min_agreement is None and _low_agreement(measured, usual)):
        weakest = list(
            dict.fromkeys(item.sample for item in measured.each.by_weakness if item.sample < len(measured.kept))
        )
        shown = [*measured.kept[:_FIRST_SHOWN], *(measured.kept[n] for n in weakest[:_WEAKEST_SHOWN]), miss.calls[-1]]
        in_turn = max(miss.calls, measured.kept[:_FIRST_SHOWN], key=len)
        samples = in_turn if measured.method.state else list({id(sample): sample for sample in shown}.values())
        error._missed = measured.method.name, samples
    return error


def _rounded_zeros(measured: Measurement, floors: Floors, context: Context) -> list[int]:
    """The outputs that are nothing but rounding in the model too, as the mean of centred values is."""
    method = measured.method
    tiny = [
        index
        for index, stats in enumerate(measured.totals)
        if stats.elements and stats.sqnr_db < WARNING_DB and stats.max_error <= _ZERO_TOLERANCE
    ]
    if not tiny or floors.min_sqnr is not None:
        return []
    usual, again = method.reference()(measured.first.tensors), method.reference()
    with other_rounding(0):
        other = again(measured.first.tensors)
    found = [index for index in tiny if compare(usual[index], other[index], None).sqnr_db < QUANTIZED_FLOOR_DB]
    for name in (method.signature.outputs[index].name for index in found):
        context.warn(f"{name} is 0 but for rounding, in the model too. Verify on other inputs.", code="low-accuracy")
    return found


def _test(method: Method, floors: Floors, zeros: Collection[int], samples: Measurement | None = None) -> Test:
    """With ``samples`` it is for a probe, whose signal counts as at least theirs."""
    lowest = floor_for_probes(method, floors)
    floor = lowest if samples or floors.min_sqnr is None else floors.min_sqnr
    least = min(lowest, _PART_FLOOR_DB)

    def of_float(index: int, spec: TensorSpec, whole: ErrorStats, parts: Sequence[Part]) -> Iterator[str | None]:
        """What the whole would hide comes first, to be named."""
        usual = {part.name: part.stats for part in samples.parts[index]} if samples else {}
        # A probe is one sample, in which a part can be weak by chance.
        judged = [part for part in parts if not samples or (part.name in usual and not part.values)]
        for part in (part for part in judged if part.is_hidden):
            yield _collapse(spec, part, lowest)
            yield _shortfall(_named(spec, part), part.stats, usual.get(part.name), floor if floor > lowest else least)
        name = f"{spec.name}, without {MASKED}," if any(part.name == MASKED for part in parts) else spec.name
        yield _shortfall(name, whole, samples and samples.totals[index], floor)
        for part in judged:
            yield _shortfall(_named(spec, part), part.stats, usual.get(part.name), least)

    def test(wholes: Sequence[ErrorStats], parts: Sequence[Sequence[Part]]) -> str | None:
        for index, (spec, stats) in enumerate(zip(method.signature.outputs, wholes, strict=True)):
            if index in zeros and stats.max_error <= _ZERO_TOLERANCE:
                continue
            if (
                stats.boxes
                and stats.agreed < stats.decisions
                and is_exact(method, floors)
                and floors.min_agreement is None
            ):
                return f"{spec.name} differs in {stats.decisions - stats.agreed} of {stats.decisions} boxes"
            if "float" in spec.dtype or "complex" in spec.dtype:
                if problem := next(filter(None, of_float(index, spec, stats, parts[index])), None):
                    return problem
            # Integer outputs of a quantized program flip near ties, and are judged together, by their agreement.
            elif not method.is_quantized and floors.min_agreement is None and stats.agreed < stats.decisions:
                return f"{spec.name} differs in {stats.decisions - stats.agreed} of {stats.decisions} values"
        return None

    return test


def _named(spec: TensorSpec, part: Part) -> str:
    return f"{spec.name}, in {part.name}," if part.name else f"{spec.name}, without its offset,"


def _shortfall(name: str, stats: ErrorStats, usual: Any, floor: float) -> str | None:
    sqnr = stats.sqnr_db_among(usual) if usual else stats.sqnr_db
    if sqnr >= floor:
        return None
    if stats.max_error == float("inf"):
        return f"{name} has NaN or Inf where the model has not, or the reverse"
    return f"{name} has an SQNR of {sqnr:.1f} dB (floor {floor:g} dB, largest error {stats.max_error:.3g})"


def _collapse(spec: TensorSpec, part: Part, floor: float) -> str | None:
    """A floor that the user has lowered takes this one down with it."""
    if part.values is None or part.stats.sqnr_db >= _COLLAPSE_FLOOR_DB + min(floor - QUANTIZED_FLOOR_DB, 0):
        return None
    name = _named(spec, part) if part.name else spec.name
    return f"{name} has collapsed to {part.values} value{'s' * (part.values > 1)} where the model has many"


def _warn_of_agreement(spec: TensorSpec, stats: ErrorStats, context: Context) -> None:
    if stats.tied > stats.agreed:
        context.warn(
            f"Most scores are all but equal, so only {stats.agreed} of {stats.decisions + stats.tied} boxes in "
            f"{spec.name} could be compared. Verify with trained weights, on real images.",
            code="tied-scores",
        )
    if stats.agreement is not None and stats.agreement < WARNING_AGREEMENT:
        what = "boxes" if stats.boxes else "predictions"
        found = f"{spec.name} agrees with the float model on {stats.agreement:.1%} of {what}"
        context.warn(f"{found}. Check the model on its real task.", code="low-accuracy")


def _judge_lowering(measured: Measurement, floors: Floors, context: Context) -> None:
    method = measured.method
    for spec, simulated, real in zip(
        method.signature.outputs, measured.simulated, measured.beside_simulated, strict=True
    ):
        expected = min(simulated.sqnr_db - _LOWERING_MARGIN_DB, _LOWERING_SAFE_DB)
        if real.elements >= _LOWERING_ELEMENTS and real.sqnr_db < expected:
            problem = f"{spec.name} has an SQNR of {real.sqnr_db:.1f} dB, "
            problem += f"where the quantized graph has {simulated.sqnr_db:.1f} dB"
            if floors.min_sqnr is None and real.sqnr_db < WARNING_DB:
                raise _failure(method, floors, _Miss(problem, measured.up_to_worst, _under(expected)))
            context.warn(f"{problem}: lowering lost accuracy.", code="lowering-loss")


def _under(floor: float) -> Test:
    return lambda wholes, _: "under the floor" if min(map(score, wholes)) < floor else None


def _failure(method: Method, floors: Floors, miss: _Miss) -> VerificationError:
    calls, test, only_last = miss.calls, miss.test, miss.only_last

    def is_wrong(start: Start) -> bool:
        reference, graph, together = method.reference(), start(), Totals(method, floors)
        for call in calls:
            results = reference(call.tensors), graph(call.tensors)
            together.add(call, *results)
        alone = Totals(method, floors)
        alone.add(calls[-1], *results)
        return any(test(totals.whole, totals.parts) for totals in ([alone] if only_last else [alone, together]))

    return blame.failure(method, miss.problem, calls if method.state else calls[-1:], is_wrong)
