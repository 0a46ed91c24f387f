"""Choose a runner, verify each method on it, and write the manifest's section."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etx.data.sequences import CallSequence
from etx.errors import RunError, UnavailableError, VerificationError
from etx.graph import programs
from etx.job.method import Method
from etx.job.recorder import Recorder
from etx.job.request import Floors
from etx.job.selection import Selection
from etx.job.sequences import EMULATED_SEQUENCES, VERIFIED_SAMPLES, Sequences
from etx.metrics.budgets import judge_metrics
from etx.metrics.check import scored_method
from etx.metrics.generated import score_generated
from etx.metrics.outputs import OutputScorer
from etx.registry.catalog import RecipeEntry
from etx.runtime import host, runners
from etx.runtime.child import Child
from etx.spec.context import Context
from etx.spec.records import Runner
from etx.steps import explain
from etx.steps.lower import delegation
from etx.steps.lower.serialize import Serialized
from etx.verification import float_graph, probes
from etx.verification.floors import default_floor
from etx.verification.judge import judge
from etx.verification.measure import Measurement, is_exact, measure
from etx.verification.sequences.verify import DEFAULT_MAX_KL, Checked, check_budgets, check_sequences, floor_of, made_up
from etx.verification.unseen import Covered, check_unseen

_BEST_DATA_FIRST = ("evaluation", "held-out", "calibration", "built-in", "example")
# The graph before quantization is run on as many samples as these multiplications allow, and on one at least.
_FLOAT_GRAPH_PRODUCTS = 5e8


@dataclass(frozen=True)
class Subject:
    """A program's bytes, with the model of each method. ``checks`` are those that its backend has made itself."""

    buffer: bytes
    methods: Sequence[Method]
    checks: Sequence[str] = ()


def verify(
    program: Subject,
    runner: Runner,
    child: Child,
    selection: Selection,
    floors: Floors,
    context: Context,
    recorder: Recorder,
) -> dict[str, Any]:
    """Raises ``UnavailableError`` if the runner cannot run the program."""
    recorder.progress("Verifying")
    methods = [replace(method, is_emulated=runner.is_emulated) for method in program.methods]
    measurements, covered, in_float = [], [], list[float]()
    runner = replace(runner, note=runners.note_of(runner, program.buffer))
    group, figures = methods[0].group, dict[str, Any]()
    load_all = functools.partial(child.load_all, runner, program.buffer, group.signatures, bool(group.shared))
    scored = scored_method(methods) if floors.metrics and not group.generates else None
    metrics = dict[str, Any]()
    for method in () if group.generates else methods:
        method = _with_one_reference(method)
        # As in an app, where a method may be given the packed weights of one that was loaded before it.
        others = [
            name for name in group.signatures if name != method.name and runner.load_all and runner.name != host.NAME
        ]
        load: Any = functools.partial(child.load, runner, program.buffer, method.name, others)
        run = _loaded(load, context)
        scorer = OutputScorer(method, floors.metrics, context) if scored and method.name == scored.name else None
        measurements.append(measure(method, run, *selection.for_verification(method), floors, recorder, scorer))
        in_float += [] if is_exact(method, floors) else _check_float_graph(measurements[-1], floors, recorder)
        judge(measurements[-1], floors, context)
        figures |= child.figures()
        to_branches = measurements[-1].branches.probes(measurements[-1].first)
        covered.append(check_unseen(measurements[-1], run, load, floors, context, recorder, to_branches))
        if scorer:
            metrics = judge_metrics(scorer, measurements[-1].data, methods, context)
    section = _section(runner, measurements, floors) if measurements else {}
    coverage = _coverage(program, measurements, covered)
    if group.has_sequences or group.shared or group.model.probes:
        sequences = selection.sequences(methods[0])
        data, samples = sequences.for_verification() if group.has_sequences else ("example", made_up(methods))
        load = functools.partial(_loaded, load_all, context)
        samples = selection.affordable(methods[0], samples, EMULATED_SEQUENCES)
        checked = check_sequences(methods, load, samples, _further(methods, sequences, context), floors, recorder)
        check_budgets(checked, methods, data, floors, context)
        section = section or _generation_section(runner, checked, data, floor_of(methods, floors), floors)
        in_float += [] if checked.float_sqnr_db is None else [checked.float_sqnr_db]
        coverage["sequences"] = checked.probes + (0 if group.generates else checked.samples)
        coverage["calls"] = max(coverage["calls"], checked.repeated)
        if floors.metrics and group.generates:
            scores = score_generated(
                group,
                floors.metrics,
                lambda kind: selection.affordable(
                    methods[0], sequences.scored_as(kind).for_verification()[1], EMULATED_SEQUENCES
                ),
                load(),
                recorder.progress,
            )
            metrics = judge_metrics(scores, data, methods, context)
    if branches := [branch for measured in measurements for branch in measured.branches.report()]:
        coverage["branches"] = branches
    optional = {
        "min_agreement": floors.min_agreement,
        "float_graph_sqnr_db": round(min(in_float), 2) if in_float else None,
        "figures": figures or None,
        "metrics": metrics or None,
    }
    return section | {"coverage": coverage} | {key: value for key, value in optional.items() if value is not None}


def _with_one_reference(method: Method) -> Method:
    """A float model with no state need not be made again."""
    if method.state:
        return method
    before, reference = method.unquantized, functools.cache(method.reference)
    is_same = before is not None and before.reference is method.reference
    return replace(
        method, reference=reference, unquantized=replace(before, reference=reference) if before and is_same else before
    )


def _check_float_graph(measured: Measurement, floors: Floors, recorder: Recorder) -> list[float]:
    """Hold the graph before quantization to the model, as a float32 program is. Gives each output's SQNR."""
    if (method := float_graph.in_float(measured.method)) is None:
        return []
    recorder.progress("Verifying the graph before quantization")
    products = programs.products(method.program)
    samples = measured.kept[: int(min(max(_FLOAT_GRAPH_PRODUCTS / (products + 1), 1), VERIFIED_SAMPLES))]
    floors = float_graph.floors_in_float(default_floor(measured.method, floors), floors)
    method, run = float_graph.runnable(method, samples[0])
    found = measure(method, run, measured.data, samples, floors, replace(recorder, progress=lambda step: None))
    with contextlib.suppress(UnavailableError):  # Every row was tied.
        if any(stats.elements or stats.decisions or stats.noise for stats in found.totals):
            judge(found, floors, Context())
    return [stats.sqnr_db for stats in found.totals if stats.elements]


def _further(methods: Sequence[Method], sequences: Sequences, context: Context) -> Iterable[CallSequence]:
    """The model's own probes, which for one that generates fill the whole context."""
    if methods[0].is_emulated and methods[0].group.generates and any(map(probes.is_slow, methods)):
        context.note("Emulation is slow, so the context was not filled to its end.")
        return ()
    return sequences.stream("probe")


def _loaded(load: Callable[[], Any], context: Context) -> Any:
    try:
        return load()
    except RunError as error:
        remedy = error.remedy or "Run with --debug for the graph of each stage, or try another recipe."
        cause = delegation.with_modules(error.cause, context.fallback)
        if error.code == "no-kernel":
            worded = explain.no_kernel(cause, context._lines)
            cause, remedy = worded.cause, f"{worded.remedy} If your runtime links one, use --no-verify."
        raise VerificationError(f"Verification failed. {cause}", remedy, code=error.code) from error


def choose_runner(owner: RecipeEntry | None, program: Serialized | None, context: Context) -> Runner:
    runner = owner and owner.ask("create_runner", context, options=context.options)
    return runner or (host.runner(program.backends, program.operators) if program else host.runner())


def unverified(reason: UnavailableError, floors: Floors, context: Context) -> dict[str, Any]:
    if floors.are_set:
        raise VerificationError(
            f"The accuracy floor cannot be checked. {reason.cause}", reason.remedy, code="cannot-verify"
        ) from reason
    context.warn(f"The program is unverified. {reason.cause}", code="unverified")
    return {"status": "unverified", "note": reason.cause}


def _section(runner: Runner, measurements: Sequence[Measurement], floors: Floors) -> dict[str, Any]:
    """The worst figure over all methods and outputs, and then each output's own."""
    totals = [stats for measured in measurements for stats in measured.totals]
    floats = [stats for stats in totals if stats.elements]
    simulated = [stats.sqnr_db for measured in measurements for stats in measured.simulated if stats.elements]
    agreements = [stats.agreement for stats in totals if stats.agreement is not None]
    floor = min(default_floor(measured.method, floors) for measured in measurements)
    weakest = [item.sqnr_db for measured in measurements for item in measured.each.by_weakness[:1]]
    clear = [stats.agreement or 0 for measured in measurements for stats in measured.each.clear_decisions.values()]
    return {
        "status": "passed",
        "runner": runner.name,
        "note": runner.note,
        "samples": sum(measured.samples for measured in measurements),
        "data": max((measured.data for measured in measurements), key=_BEST_DATA_FIRST.index),
        "sqnr_db": round(min(stats.sqnr_db for stats in floats), 2) if floats else None,
        "max_abs_error": min(max(stats.max_error for stats in floats), 1e38) if floats else None,
        "top1_agreement": round(min(agreements), 4) if agreements else None,
        "weakest_sample_db": round(min(weakest), 2) if weakest else None,
        "clear_agreement": round(min(clear), 4) if clear else None,
        "min_sqnr_db": floor if floors.min_sqnr is None else floors.min_sqnr,
        "simulated_sqnr_db": round(min(simulated), 2) if simulated else None,
        "probes": [label for measured in measurements for label in measured.sizes],
        "outputs": [
            {
                "method": measured.method.name,
                "name": spec.name,
                "sqnr_db": round(stats.sqnr_db, 2) if stats.elements else None,
                "top1_agreement": None if stats.agreement is None else round(stats.agreement, 4),
                "parts": [
                    {"name": part.name or "the whole without its offset", "sqnr_db": round(part.stats.sqnr_db, 2)}
                    for part in parts
                ],
            }
            for measured in measurements
            for spec, (stats, parts) in zip(measured.method.signature.outputs, measured.outputs(), strict=True)
        ],
    }


def _generation_section(runner: Runner, checked: Checked, data: str, floor: float, floors: Floors) -> dict[str, Any]:
    """The figures are those of the logits, without their offset."""
    total = checked.total
    return {
        "status": "passed",
        "runner": runner.name,
        "note": runner.note,
        "samples": checked.samples,
        "tokens": total.logits.decisions,
        "data": data,
        "kl_divergence": float(f"{total.kl:.4g}"),
        "top1_agreement": round(total.logits.agreement or 0, 4),
        "sqnr_db": round(total.sqnr_db, 2),
        "max_abs_error": min(total.logits.max_error, 1e38),
        "max_kl": DEFAULT_MAX_KL if floors.max_kl is None else floors.max_kl,
        "min_sqnr_db": floor,
        "simulated_sqnr_db": None,
        "probes": [],
        "outputs": [
            {
                "method": method,
                "name": name,
                "sqnr_db": round(stats.sqnr_db, 2) if stats.elements else None,
                "top1_agreement": None if stats.agreement is None else round(stats.agreement, 4),
                "parts": [],
            }
            for (method, name), stats in total.outputs.items()
        ],
    }


def _coverage(program: Subject, measurements: Sequence[Measurement], covered: Sequence[Covered]) -> dict[str, Any]:
    return {
        "parts": sum(len(parts) for measured in measurements for parts in measured.parts),
        "values": list(dict.fromkeys(label for item in covered for label in item.values)),
        "sizes": sum(len(measured.sizes) for measured in measurements),
        "calls": max((item.calls for item in covered), default=0),
        "backend": list(program.checks),
    }
