"""Hold a measurement to its floors, and name the step that is to blame when it misses one."""

from __future__ import annotations

from etx import graphs
from etx.data.samples import Sample
from etx.errors import EtxError, VerificationError, boundary
from etx.job import Job
from etx.pipeline import weights
from etx.pipeline.method import Method
from etx.signature import TensorSpec
from etx.verification.measure import Measurement, score, tallies
from etx.verification.metrics import Tally

FLOAT_FLOOR_DB = 60.0
HALF_FLOOR_DB = 25.0
QUANTIZED_FLOOR_DB = 10.0
WARNING_DB = 20.0
WARNING_AGREEMENT = 0.9
# A backend rounds differently from PyTorch, but stays near the quantized graph or else above this.
_LOWERING_MARGIN_DB, _LOWERING_SAFE_DB = 10.0, 30.0
# On fewer values than this, a gap of that size can be chance.
_LOWERING_ELEMENTS = 64
_LOSS = "The cause is quantization loss"


def default_floor(job: Job, method: Method) -> float:
    if job.recipe.min_sqnr is not None:
        return job.recipe.min_sqnr
    if method.simulation is not None:
        return QUANTIZED_FLOOR_DB
    is_half = any("float16" in spec.dtype for spec in (*method.signature.inputs, *method.signature.outputs))
    return HALF_FLOOR_DB if is_half else FLOAT_FLOOR_DB


def judge(job: Job, measured: Measurement) -> None:
    method, request = measured.method, job.request
    usual = default_floor(job, method)
    floor = usual if request.min_sqnr is None else request.min_sqnr
    outputs = method.signature.outputs
    if all(not (tally.elements or tally.decisions or tally.noise) for tally in measured.totals):
        raise VerificationError(
            f"The float model gives only NaN or empty outputs on the {measured.data} data, so nothing can be compared.",
            "Verify on real inputs, with --eval or evaluation=.",
        )
    where = "the example" if measured.data == "example" else f"{measured.samples} {measured.data} samples"
    assert measured.worst is not None
    for spec, tally in zip(outputs, measured.totals, strict=True):
        if problem := _shortfall(job, method, spec, tally, tally.sqnr_db, floor):
            raise _failure(method, f"{problem} on {where}", measured.worst, floor)
        _judge_agreement(job, method, spec, tally, where, measured.worst)
        if method.simulation is not None and tally.sqnr_db < WARNING_DB:
            job.context.warn(
                f"{spec.name} has an SQNR of only {tally.sqnr_db:.1f} dB. Check the model on its real task."
            )
    if request.min_agreement is not None and not any(tally.decisions for tally in measured.totals):
        raise VerificationError("A floor on agreement was set, but no output has classes.", "Set a floor on SQNR.")

    # A probe is no real input, so a floor that the user raised does not apply to it.
    for probe, found in measured.probes:
        for spec, tally, total in zip(outputs, found, measured.totals, strict=True):
            if problem := _shortfall(job, method, spec, tally, tally.sqnr_db_among(total), min(floor, usual)):
                raise _failure(method, f"{problem} on {probe.label}", probe, min(floor, usual))

    for spec, simulated, real in zip(outputs, measured.simulated, measured.beside_simulated, strict=True):
        expected = min(simulated.sqnr_db - _LOWERING_MARGIN_DB, _LOWERING_SAFE_DB)
        if real.elements >= _LOWERING_ELEMENTS and real.sqnr_db < expected:
            problem = f"{spec.name} has an SQNR of {real.sqnr_db:.1f} dB, "
            problem += f"where the quantized graph has {simulated.sqnr_db:.1f} dB"
            if request.min_sqnr is None and real.sqnr_db < WARNING_DB:
                raise _failure(method, problem, measured.worst, expected)
            job.context.warn(f"{problem}: lowering lost accuracy.")


def _shortfall(job: Job, method: Method, spec: TensorSpec, tally: Tally, sqnr: float, floor: float) -> str | None:
    if "float" in spec.dtype or "complex" in spec.dtype:
        if sqnr >= floor:
            return None
        if tally.max_error == float("inf"):
            return f"{spec.name} has NaN or Inf where the model has not, or the reverse"
        return f"{spec.name} has an SQNR of {sqnr:.1f} dB (floor {floor:g} dB, largest error {tally.max_error:.3g})"
    # Integer outputs of a quantized program flip near ties, and are judged together, by their agreement.
    if method.simulation is None and job.request.min_agreement is None and tally.agreed < tally.decisions:
        return f"{spec.name} differs in {tally.decisions - tally.agreed} of {tally.decisions} values"
    return None


def _judge_agreement(job: Job, method: Method, spec: TensorSpec, tally: Tally, where: str, worst: Sample) -> None:
    if tally.agreement is None:
        return
    floor = job.request.min_agreement
    if floor is None:
        floor = 0.0 if tally.elements else 0.5  # An integer output has no SQNR to fail on.
    found = f"{spec.name} agrees with the float model on {tally.agreement:.1%} of predictions"
    if tally.agreement < floor:
        raise _failure(method, f"{found} (floor {floor:.1%}) on {where}", worst, FLOAT_FLOOR_DB)
    if tally.agreement < WARNING_AGREEMENT:
        job.context.warn(f"{found}. Check the model on its real task.")


def _failure(method: Method, problem: str, sample: Sample, floor: float) -> VerificationError:
    cause, remedy = _blame(method, sample, floor)
    name = "" if method.name == "forward" else f" of {method.name}"
    error = VerificationError(f"Verification{name} failed: {problem}.\n{cause}", remedy)
    error.is_quantization_loss = cause.startswith(_LOSS)
    return error


def _blame(method: Method, sample: Sample, floor: float) -> tuple[str, str]:
    """Run the graph of each step in PyTorch, to find the first that is below the floor."""
    quantized = False
    for step, program in method.stages:
        quantizes = not quantized and weights.is_quantized(program)
        quantized |= quantizes
        try:
            with boundary(step):
                reference, graph = method.reference(), graphs.eager(program)
                runs = [(reference(sample.tensors), graph(sample.tensors)) for _ in range(2)]
                axes = [None] * len(method.signature.outputs)
                lowest = min(score(tally) for pair in runs for tally in tallies(method, sample, *pair, axes))
        except EtxError:
            if step != "capture":
                continue  # A backend's own operators may not run in PyTorch.
            lowest = float("-inf")
        if lowest >= floor:
            continue
        if quantizes:
            return (
                f"{_LOSS}: the quantized graph has {lowest:.1f} dB in PyTorch, before lowering.",
                "Calibrate on more typical samples, use --keep-float or a more precise recipe, or lower the floor.",
            )
        if step == "capture":
            return (
                "The captured graph differs from the model already.",
                "Remove randomness, Python state and branches on sizes from forward, or narrow the dynamic range.",
            )
        skip = f"--skip-pass {step.removeprefix('the pass ')}" if "/" in step else "a recipe without it"
        return f"The cause is {step}: the graph is right before it and wrong after it.", f"Export with {skip}."
    return (
        "The cause is a lowering fault: the graph is right in PyTorch, and the backend or runtime computes otherwise.",
        "Try another recipe, and report this to the backend's makers. --debug keeps the graph of each stage.",
    )
