"""Choose a runner, verify each method on it, and write the manifest's section."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from etx.errors import RunError, UnavailableError, VerificationError
from etx.job import Job
from etx.pipeline import delegation
from etx.pipeline.method import Method
from etx.pipeline.serialize import Serialized
from etx.runtime import host
from etx.runtime.child import Child
from etx.specs import Runner
from etx.verification.judge import default_floor, judge
from etx.verification.measure import Measurement, measure

_BEST_DATA_FIRST = ("evaluation", "held-out", "calibration", "built-in", "example")


def verify(job: Job, methods: Sequence[Method], program: Serialized, child: Child | None) -> dict[str, Any]:
    if child is None:
        return {"status": "unverified", "note": "Verification was turned off."}
    job.progress("Verifying")
    runner, measurements = choose_runner(job, program), []
    figures: dict[str, Any] = {}
    for method in methods:
        try:
            run = child.load(runner, program.buffer, method.name)
        except UnavailableError as error:
            return _unverified(job, error)
        except RunError as error:
            remedy = error.remedy or "Run with --debug for the graph of each stage, or try another recipe."
            if "no kernel for" in error.cause:
                remedy = (
                    "Write that part of the model with other operators. If your runtime links one, use --no-verify."
                )
            cause = delegation.with_modules(error.cause, job.context.fallback)
            raise VerificationError(f"Verification failed. {cause}", remedy) from error
        measurements.append(measure(job, method, run))
        judge(job, measurements[-1])
        figures |= child.figures()
    return _section(job, runner, measurements) | ({"figures": figures} if figures else {})


def choose_runner(job: Job, program: Serialized | None) -> Runner:
    runner = job.ask_owner("create_runner", options=job.context.options)
    return runner or (host.runner(program.backends, program.operators) if program else host.runner())


def _unverified(job: Job, reason: UnavailableError) -> dict[str, Any]:
    if job.request.min_sqnr is not None or job.request.min_agreement is not None:
        raise VerificationError(f"The accuracy floor cannot be checked. {reason.cause}", reason.remedy) from reason
    job.context.warn(f"The program is unverified. {reason.cause}")
    return {"status": "unverified", "note": reason.cause}


def _section(job: Job, runner: Runner, measurements: Sequence[Measurement]) -> dict[str, Any]:
    """The worst figure over all methods and outputs, and then each output's own."""
    totals = [tally for measured in measurements for tally in measured.totals]
    floats = [tally for tally in totals if tally.elements]
    simulated = [tally.sqnr_db for measured in measurements for tally in measured.simulated if tally.elements]
    agreements = [tally.agreement for tally in totals if tally.agreement is not None]
    floor = min(default_floor(job, measured.method) for measured in measurements)
    return {
        "status": "passed",
        "runner": runner.name,
        "note": runner.note,
        "samples": sum(measured.samples for measured in measurements),
        "data": max((measured.data for measured in measurements), key=_BEST_DATA_FIRST.index),
        "sqnr_db": round(min(tally.sqnr_db for tally in floats), 2) if floats else None,
        "max_abs_error": min(max(tally.max_error for tally in floats), 1e38) if floats else None,
        "top1_agreement": round(min(agreements), 4) if agreements else None,
        "min_sqnr_db": floor if job.request.min_sqnr is None else job.request.min_sqnr,
        "simulated_sqnr_db": round(min(simulated), 2) if simulated else None,
        "probes": [
            probe.label for measured in measurements for probe, _ in measured.probes if " of shape " in probe.label
        ],
        "outputs": [
            {
                "method": measured.method.name,
                "name": spec.name,
                "sqnr_db": round(tally.sqnr_db, 2) if tally.elements else None,
                "top1_agreement": None if tally.agreement is None else round(tally.agreement, 4),
            }
            for measured in measurements
            for spec, tally in zip(measured.method.signature.outputs, measured.totals, strict=True)
        ],
    }
