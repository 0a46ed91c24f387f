"""Check a program on inputs unlike its samples: other values, and for a model with state, later calls."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from etx.data.samples import Sample
from etx.errors import RunError, VerificationError
from etx.graph import control_flow
from etx.graph.nodes import op_name
from etx.job.method import Function, Method, StageGraph
from etx.job.recorder import Recorder
from etx.job.request import Floors
from etx.spec.context import Context
from etx.steps.capture import integers
from etx.steps.quantize import weights
from etx.verification import blame, probes
from etx.verification.conditioning import with_other_weights
from etx.verification.error_stats import HUGE, as_real
from etx.verification.expectation import Expectation, ExpectedResults, Results, Start, run_calls
from etx.verification.floors import FLOAT_FLOOR_DB, QUANTIZED_FLOOR_DB, floor_for_probes
from etx.verification.measure import Measurement, run_program

# A float program may be this much less accurate on a probe than on its samples.
_PROBE_MARGIN_DB = 10.0
# The error of a weak output is judged as if that output had at least this fraction of its usual magnitude.
_MIN_SHARE = 0.01
# Coarse arithmetic may have this relative error at each step, and this many times its usual error in the output.
_COARSE_ROUNDING, _USUAL_ERRORS = 2.0**-7, 4
_MIN_CALLS, _ROUNDINGS = 8, 4
# A float program with an SQNR under this may be computing in 16 bits.
_FLOAT32_DB = 75.0


@dataclass(frozen=True)
class ProbeCoverage:
    """The labels of the value probes that the model accepted, and the length of the call sequence if it has state."""

    values: list[str]
    calls: int


@dataclass(frozen=True)
class _Check:
    """One comparison of ``subject``, which is a graph or None for the program, with an expectation.

    ``suspects`` are the stages between the two. If it is None, any step may be the cause, including quantization.
    """

    expectation: Expectation
    subject: Start | None
    suspects: Sequence[StageGraph] | None


def check_unseen(
    measured: Measurement,
    run: Function,
    load: Start,
    floors: Floors,
    context: Context,
    recorder: Recorder,
    more: Sequence[Sample] = (),
) -> ProbeCoverage:
    """Check the program on later calls and on probes with other values, including those in ``more``.

    ``load`` resets the program that ``run`` calls to its initial state, as ``Program.reset`` does.
    """
    method, sample = measured.method, probes.varied(measured.first)
    if method.was_quantized:  # Without its quantized graph, saturation could not be told from a fault.
        return ProbeCoverage([], 0)
    checks, program = _checks(measured, floors), load if method.state else lambda: run

    def try_calls(calls: Sequence[Sample], where: Callable[[int], str], further: Sequence[_Check] = ()) -> bool:
        for check in (*checks, *further):
            if (expected := run_calls(check.expectation.reference, calls)) is None:
                return False
            try:
                _run_check(method, check, expected, calls, where, program)
            except VerificationError as error:
                # Outside the model's domain, a backend may refuse where PyTorch gives NaN.
                is_finite = all(output.isfinite().all() for outputs in expected for output in outputs)
                if is_finite or error.code != RunError.code:
                    raise
                load()
                return False
        return True

    length = 0
    if method.state:
        recorder.progress("Verifying later calls")
        calls = [sample, *probes.later_calls(sample, max(_MIN_CALLS, 2 * probes.calls_through_state(method)) - 1)]
        while calls and not try_calls(calls, lambda n: f"call {n + 1} of a sequence, after a reset"):
            calls.pop()  # A cache may be full sooner.
        length = len(calls)
    values = []
    is_slow = probes.is_slow(method)
    is_coarse = floors.recipe_sqnr is not None or min(stats.sqnr_db for stats in measured.totals) < _FLOAT32_DB
    is_half = method.simulation is None and is_coarse
    largest = probes.largest_factor(method, context, is_half)
    missing = [
        probe for probe in probes.with_missing_values(method, sample, not is_coarse) if _model_handles(method, probe)
    ]
    for probe in (
        *probes.with_other_values(sample, largest, is_slow),
        *more,
        *probes.with_new_integers(method, sample, largest),
        *missing,
    ):
        recorder.progress(f"Verifying on {probe.label}")
        # What a call leaves in the state shows only in the next.
        calls = [probe, sample] if length > 1 else [probe]
        labels = [f"a probe with {probe.label}", f"the call after a probe with {probe.label}"]
        if try_calls(
            calls,
            labels.__getitem__,
            _checks_against_model(method, checks[-1]) if id(probe) in map(id, missing) else (),
        ):
            values.append(probe.label)
            checks = checks[-1:] if is_slow else checks
    return ProbeCoverage(values, length)


def _model_handles(method: Method, probe: Sample) -> bool:
    """Tell whether the model's own checks catch the probe's NaN or Inf, so that all its outputs are finite."""
    results = run_calls(method.reference, [probe])
    return results is not None and all((as_real(output).abs() < HUGE).all() for output in results[0])


def _checks_against_model(method: Method, check: _Check) -> list[_Check]:
    """Return a check against the model. A value that replaces a NaN occurs in real use, so it must not saturate."""
    expectation = replace(check.expectation, name="the model", reference=method.reference, alternatives=())
    return [_Check(expectation, None, None)] if method.simulation else []


def _run_check(
    method: Method,
    check: _Check,
    expected: Results,
    calls: Sequence[Sample],
    where: Callable[[int], str],
    program: Start,
) -> None:
    """Make the calls on the check's subject, and raise ``VerificationError`` if a result is not as expected."""
    right = ExpectedResults(method, check.expectation, calls, expected)

    def fault_in(found: Results) -> tuple[int, str] | None:
        return right.fault(found) or _first_inexact_output(method, expected, found)

    def results(start: Start) -> Results:
        function = start()
        return [function(call.tensors) for call in calls]

    found: Results | None
    if check.subject:
        found = run_calls(check.subject, calls)  # A backend's own operators may not run in PyTorch.
    else:
        function = program()
        found = [run_program(method, function, calls[: n + 1], where(n)) for n in range(len(calls))]
    if found is not None and (fault := fault_in(found)):
        number, problem = fault
        raise blame.failure(
            method,
            f"{problem}, on {where(number)}",
            calls[: number + 1],
            lambda start: fault_in(results(start)) is not None,
            check.suspects,
        )


def _first_inexact_output(method: Method, expected: Results, found: Results) -> tuple[int, str] | None:
    """Return the first difference in an output that depends on no float. It must be exact under every recipe."""
    outputs = method.signature.outputs
    exact = integers.exact_outputs(method.first_graph) if any("float" not in spec.dtype for spec in outputs) else []
    for number, index in itertools.product(range(len(expected)), exact):
        wanted, got = expected[number][index], found[number][index]
        if wanted.shape == got.shape and (wrong := wanted != got).any():
            return number, f"{outputs[index].name} has {got[wrong][0].item()} for {wanted[wrong][0].item()}"
    return None


def _checks(measured: Measurement, floors: Floors) -> list[_Check]:
    """Return the comparisons to make on each probe. A float program is compared with the model.

    A quantized program saturates outside its calibrated range, which is not a fault. So it is compared with the
    quantized graph, and the graph that went into quantization is compared with the model.
    """
    method, model = measured.method, measured.method.reference
    floor, stages = floor_for_probes(method, floors), method.stages
    sizes = [min([total.rms, *(part.stats.rms for part in parts)]) for total, parts in measured.outputs()]
    errors = [total.rms_error * _USUAL_ERRORS for total in measured.totals]

    def coarse(name: str, reference: Start, others: Sequence[Start] = ()) -> Expectation:
        return Expectation(name, reference, min(floor, QUANTIZED_FLOOR_DB), sizes, errors, _COARSE_ROUNDING, others)

    def fine(floor: float) -> Expectation:
        return Expectation(
            "the model", model, floor - _PROBE_MARGIN_DB, [_MIN_SHARE * size for size in sizes], [0.0] * len(sizes)
        )

    def graph(stage: StageGraph) -> Start:
        return functools.partial(stage.start, bool(method.state))

    if method.simulation is None:
        return [_Check(fine(floor) if floor >= FLOAT_FLOOR_DB else coarse("the model", model), None, stages)]
    simulated = next(number for number, stage in enumerate(stages) if stage.program is method.simulation)
    amounts = [_quantization_extent(stage) for stage in stages[: simulated + 1]]
    first, last = amounts.count((0, 0)), amounts.index(amounts[-1])
    # With dynamic quantization, a backend may choose a range for each row, and so come nearer to the model.
    is_dynamic = any("choose_qparams" in op_name(node) for node in control_flow.all_calls(method.simulation))
    # Another rounding of its weights may decide a near tie, as in a saturated softmax, the other way.
    rounded = [functools.partial(with_other_weights, stages[last].program, trial) for trial in range(_ROUNDINGS)]
    quantized = coarse("the quantized graph", graph(stages[last]), [model, *rounded] if is_dynamic else [])
    checks = [_Check(quantized, None, stages[last + 1 :])]
    if first and (floors.min_sqnr is None or floors.min_sqnr >= floor):
        expectation = coarse("the model", model) if method.is_half else fine(FLOAT_FLOOR_DB)
        checks.insert(0, _Check(expectation, graph(stages[first - 1]), stages[:first]))
    return checks


def _quantization_extent(stage: StageGraph) -> tuple[int, int]:
    return sum(map(weights.is_quantized, control_flow.with_bodies(stage.program))), weights.count(
        stage.program
    ).quantized
