"""Choose a runner, verify each method on it, and write the manifest's section."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from etx.data.samples import as_samples
from etx.errors import RunError, UnavailableError, VerificationError, boundary
from etx.graph import programs
from etx.job.method import Function, Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.request import Floors
from etx.job.selection import VERIFIED_SAMPLES, Selection
from etx.registry.catalog import RecipeEntry
from etx.runtime import host, runners
from etx.runtime.child import Child, Player
from etx.spec.context import Context
from etx.spec.extensions import ProbeSource
from etx.spec.records import Runner
from etx.steps import explain
from etx.steps.lower import delegation
from etx.steps.lower.serialize import Serialized
from etx.verification import float_graph
from etx.verification.floors import default_floor
from etx.verification.judge import judge
from etx.verification.measure import SCORER_FAILED, Measurement, is_exact, measure
from etx.verification.unseen_inputs import ProbeCoverage, check_unseen

_BEST_DATA_FIRST = ("evaluation", "held-out", "calibration", "built-in", "example")
# The graph before quantization is run on as many samples as these multiplications allow, and on one at least.
_FLOAT_GRAPH_PRODUCTS = 5e8


@dataclass(frozen=True)
class ProgramToVerify:
    """A program's bytes, with the model of each method. ``checks`` are those that its backend has made itself."""

    buffer: bytes
    methods: Sequence[Method]
    checks: Sequence[str] = ()


@dataclass(frozen=True)
class Verification:
    """One program that is being verified, as a plugin's ``Verifier`` gets it.

    ``section`` is the manifest's ``verification`` so far, and ``samples`` chooses what to verify on.
    """

    buffer: bytes
    methods: Sequence[Method]
    runner: Runner
    child: Child
    samples: Selection
    floors: Floors
    context: Context
    recorder: Recorder
    section: dict[str, Any] = field(default_factory=dict)

    def load(self, name: str) -> Function:
        """Load one method of the program in its initial state. The result takes and returns flat lists of tensors."""
        return functools.partial(self.methods[0].group.signatures[name].run, self._load_encoded(name))

    def load_all(self) -> Player:
        """Load every method, to play sequences of calls on them."""
        group = self.methods[0].group
        return self._explained(self.child.load_all, group.signatures, bool(group.shared))

    def _load_encoded(self, name: str) -> Function:
        # As in an app, where a method may be given the packed weights of one that was loaded before it.
        loads_others = self.runner.load_all and self.runner.name != host.NAME
        others = [other for other in self.methods[0].group.signatures if other != name and loads_others]
        return self._explained(self.child.load, name, others)

    def _explained(self, load: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return load(self.runner, self.buffer, *arguments)
        except RunError as error:
            remedy = error.remedy or "Run with --debug for the graph of each stage, or try another recipe."
            cause = delegation.with_modules(error.cause, self.context.fallback)
            if error.code == "no-kernel":
                worded = explain.no_kernel(cause, self.context._lines)
                cause, remedy = worded.cause, f"{worded.remedy} If your runtime links one, use --no-verify."
            raise VerificationError(f"Verification failed. {cause}", remedy, code=error.code) from error


def verify(
    program: ProgramToVerify, runner: Runner, child: Child, floors: Floors, plan: Plan, recorder: Recorder
) -> dict[str, Any]:
    """Return the manifest's ``verification``. It raises ``UnavailableError`` if the runner cannot run the program."""
    recorder.progress("Verifying")

    def run(buffer: bytes = program.buffer) -> dict[str, Any]:
        return _verify(replace(program, buffer=buffer), runner, child, floors, plan, recorder)

    return plan.plugins.wrap("wrap_verification", run, buffer=program.buffer, methods=program.methods)


def _verify(
    program: ProgramToVerify, runner: Runner, child: Child, floors: Floors, plan: Plan, recorder: Recorder
) -> dict[str, Any]:
    methods = [replace(method, is_emulated=runner.is_emulated) for method in program.methods]
    selection = Selection(plan.request, plan.context)
    job = Verification(program.buffer, methods, runner, child, selection, floors, plan.context, recorder)
    job.section.update(status="passed", runner=runner.name, note=runners.note_of(runner, program.buffer))
    verifiers = [
        (plugin, verifier)
        for plugin in plan.plugins.implementing("create_verifier")
        if (verifier := plugin.call("create_verifier", methods=methods, floors=floors))
    ]
    is_replaced = any(verifier.replaces_comparison for _, verifier in verifiers)
    sources = _compare(job, [] if is_replaced else methods, plan)
    job.section["coverage"]["backend"] = list(program.checks)
    for plugin, verifier in verifiers:
        with plugin.blamed("its verifier"):
            job.section.update(verifier.verify(job) or {})
            if verifier.replaces_comparison and not job.section["samples"]:
                raise ValueError("it replaces the comparison, and has checked no samples")
    for key, entries in (item for source in sources for item in source.report().items()):
        job.section["coverage"].setdefault(key, []).extend(entries)
    return job.section


def _compare(job: Verification, methods: Sequence[Method], plan: Plan) -> list[ProbeSource]:
    """Compare each method with its model, on the samples and on probes, and write the figures into ``job.section``."""
    floors, context, recorder = job.floors, job.context, job.recorder
    measurements, covered, in_float, figures, scores = [], [], list[float](), dict[str, Any](), dict[str, Any]()
    all_sources: list[ProbeSource] = []
    for method in map(_with_one_reference, methods):
        load = functools.partial(job._load_encoded, method.name)
        run = load()
        scorers = plan.plugins.answers("create_scorer", method=method, methods=methods, floors=floors, context=context)
        all_sources += (sources := plan.plugins.answers("create_probe_source", method=method))
        measured = measure(method, run, *job.samples.for_verification(method), floors, recorder, scorers, sources)
        in_float += [] if is_exact(method, floors) else _check_float_graph(measured, floors, recorder)
        judge(measured, floors, context)
        figures |= job.child.figures()
        unusual = as_samples((item for source in sources for item in source.unusual(measured.first)), method.signature)
        covered.append(check_unseen(measured, run, load, floors, context, recorder, list(unusual)))
        for scorer in scorers:
            with boundary(SCORER_FAILED, code="plugin-failed"):
                scores |= scorer.report(measured.data)
        measurements.append(measured)
    optional = {
        "min_agreement": floors.min_agreement,
        "float_graph_sqnr_db": round(min(in_float), 2) if in_float else None,
        "figures": figures or None,
    }
    job.section.update(_figures(measurements, floors), coverage=_coverage(measurements, covered), **scores)
    job.section.update({key: value for key, value in optional.items() if value is not None})
    return all_sources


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


def choose_runner(owner: RecipeEntry | None, program: Serialized | None, context: Context) -> Runner:
    runner = owner and owner.ask("create_runner", context, options=context.options)
    backends, operators = (program.backends, program.operators) if program else ((), ())
    return runner or host.runner(backends, operators, owner.plugin.name if owner else None)


def unverified(reason: UnavailableError, floors: Floors, context: Context) -> dict[str, Any]:
    if floors.are_set:
        raise VerificationError(
            f"The accuracy floor cannot be checked. {reason.cause}", reason.remedy, code="cannot-verify"
        ) from reason
    context.warn(f"The program is unverified. {reason.cause}", code="unverified")
    return {"status": "unverified", "note": reason.cause}


def _figures(measurements: Sequence[Measurement], floors: Floors) -> dict[str, Any]:
    """The worst figure over all methods and outputs, and then each output's own."""
    totals = [stats for measured in measurements for stats in measured.totals]
    floats = [stats for stats in totals if stats.elements]
    simulated = [stats.sqnr_db for measured in measurements for stats in measured.simulated if stats.elements]
    agreements = [stats.agreement for stats in totals if stats.agreement is not None]
    floor = min(default_floor(measured.method, floors) for measured in measurements) if measurements else None
    weakest = [item.sqnr_db for measured in measurements for item in measured.each.weakest_first[:1]]
    clear = [stats.agreement or 0 for measured in measurements for stats in measured.each.clear_decisions.values()]
    return {
        "samples": sum(measured.samples for measured in measurements),
        "data": max((measured.data for measured in measurements), key=_BEST_DATA_FIRST.index, default="example"),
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


def _coverage(measurements: Sequence[Measurement], covered: Sequence[ProbeCoverage]) -> dict[str, Any]:
    return {
        "parts": sum(len(parts) for measured in measurements for parts in measured.parts),
        "values": list(dict.fromkeys(label for item in covered for label in item.values)),
        "sizes": sum(len(measured.sizes) for measured in measurements),
        "calls": max((item.calls for item in covered), default=0),
    }
