"""Hold a measurement to its floors, and name the step that is to blame when it misses one."""

from __future__ import annotations

from typing import NamedTuple

from etx.data.samples import Sample
from etx.errors import EtxError, VerificationError, boundary
from etx.graph import programs
from etx.job.method import Method
from etx.job.request import Floors
from etx.program.signature import TensorSpec
from etx.spec.context import Context
from etx.steps.quantize import weights
from etx.verification.measure import Measurement, output_stats, score
from etx.verification.metrics import ErrorStats

FLOAT_FLOOR_DB = 60.0
HALF_FLOOR_DB = 25.0
QUANTIZED_FLOOR_DB = 10.0
WARNING_DB = 20.0
WARNING_AGREEMENT = 0.9
# A backend rounds differently from PyTorch, but stays near the quantized graph or else above this.
_LOWERING_MARGIN_DB, _LOWERING_SAFE_DB = 10.0, 30.0
# On fewer values than this, a gap of that size can be chance.
_LOWERING_ELEMENTS = 64


def default_floor(method: Method, floors: Floors) -> float:
    if floors.recipe_sqnr is not None:
        return floors.recipe_sqnr
    if method.simulation is not None:
        return QUANTIZED_FLOOR_DB
    is_half = any("float16" in spec.dtype for spec in (*method.signature.inputs, *method.signature.outputs))
    return HALF_FLOOR_DB if is_half else FLOAT_FLOOR_DB


def judge(measured: Measurement, floors: Floors, context: Context) -> None:
    method = measured.method
    usual = default_floor(method, floors)
    floor = usual if floors.min_sqnr is None else floors.min_sqnr
    outputs = method.signature.outputs
    if all(not (stats.elements or stats.decisions or stats.noise) for stats in measured.totals):
        raise VerificationError(
            f"The float model gives only NaN or empty outputs on the {measured.data} data, so nothing can be compared.",
            "Verify on real inputs, with --eval or evaluation=.",
            code="cannot-verify",
        )
    where = "the example" if measured.data == "example" else f"{measured.samples} {measured.data} samples"
    assert measured.worst is not None
    for spec, stats in zip(outputs, measured.totals, strict=True):
        if problem := _shortfall(method, floors, spec, stats, stats.sqnr_db, floor):
            raise _failure(method, f"{problem} on {where}", measured.worst, floor)
        _judge_agreement(method, floors, spec, stats, where, measured.worst, context)
        if method.simulation is not None and stats.sqnr_db < WARNING_DB:
            context.warn(
                f"{spec.name} has an SQNR of only {stats.sqnr_db:.1f} dB. Check the model on its real task.",
                code="low-accuracy",
            )
    if floors.min_agreement is not None and not any(stats.decisions for stats in measured.totals):
        raise VerificationError(
            "A floor on agreement was set, but no output has classes.", "Set a floor on SQNR.", code="cannot-verify"
        )

    # A probe is no real input, so a floor that the user raised does not apply to it.
    for probe, found in measured.probes:
        for spec, stats, total in zip(outputs, found, measured.totals, strict=True):
            if problem := _shortfall(method, floors, spec, stats, stats.sqnr_db_among(total), min(floor, usual)):
                raise _failure(method, f"{problem} on {probe.label}", probe, min(floor, usual))

    for spec, simulated, real in zip(outputs, measured.simulated, measured.beside_simulated, strict=True):
        expected = min(simulated.sqnr_db - _LOWERING_MARGIN_DB, _LOWERING_SAFE_DB)
        if real.elements >= _LOWERING_ELEMENTS and real.sqnr_db < expected:
            problem = f"{spec.name} has an SQNR of {real.sqnr_db:.1f} dB, "
            problem += f"where the quantized graph has {simulated.sqnr_db:.1f} dB"
            if floors.min_sqnr is None and real.sqnr_db < WARNING_DB:
                raise _failure(method, problem, measured.worst, expected)
            context.warn(f"{problem}: lowering lost accuracy.", code="lowering-loss")


def _shortfall(
    method: Method, floors: Floors, spec: TensorSpec, stats: ErrorStats, sqnr: float, floor: float
) -> str | None:
    if "float" in spec.dtype or "complex" in spec.dtype:
        if sqnr >= floor:
            return None
        if stats.max_error == float("inf"):
            return f"{spec.name} has NaN or Inf where the model has not, or the reverse"
        return f"{spec.name} has an SQNR of {sqnr:.1f} dB (floor {floor:g} dB, largest error {stats.max_error:.3g})"
    # Integer outputs of a quantized program flip near ties, and are judged together, by their agreement.
    if method.simulation is None and floors.min_agreement is None and stats.agreed < stats.decisions:
        return f"{spec.name} differs in {stats.decisions - stats.agreed} of {stats.decisions} values"
    return None


def _judge_agreement(
    method: Method, floors: Floors, spec: TensorSpec, stats: ErrorStats, where: str, worst: Sample, context: Context
) -> None:
    if stats.agreement is None:
        return
    floor = floors.min_agreement
    if floor is None:
        floor = 0.0 if stats.elements else 0.5  # An integer output has no SQNR to fail on.
    found = f"{spec.name} agrees with the float model on {stats.agreement:.1%} of predictions"
    if stats.agreement < floor:
        raise _failure(method, f"{found} (floor {floor:.1%}) on {where}", worst, FLOAT_FLOOR_DB)
    if stats.agreement < WARNING_AGREEMENT:
        context.warn(f"{found}. Check the model on its real task.", code="low-accuracy")


class _Blame(NamedTuple):
    code: str
    cause: str
    remedy: str
    pass_name: str | None = None


def _failure(method: Method, problem: str, sample: Sample, floor: float) -> VerificationError:
    blame = _blame(method, sample, floor)
    name = "" if method.name == "forward" else f" of {method.name}"
    error = VerificationError(f"Verification{name} failed: {problem}.\n{blame.cause}", blame.remedy, code=blame.code)
    error.is_quantization_loss, error.pass_name = blame.code == "quantization-loss", blame.pass_name
    return error


def _blame(method: Method, sample: Sample, floor: float) -> _Blame:
    """Run the graph of each step in PyTorch, to find the first that is below the floor."""
    quantized = False
    for stage in method.stages:
        step, program = stage.step, stage.program
        quantizes = not quantized and weights.is_quantized(program)
        quantized |= quantizes
        try:
            with boundary(step):
                reference, graph = method.reference(), programs.eager(program)
                runs = [(reference(sample.tensors), graph(sample.tensors)) for _ in range(2)]
                axes = [None] * len(method.signature.outputs)
                lowest = min(score(stats) for pair in runs for stats in output_stats(method, sample, *pair, axes))
        except EtxError:
            if step != "capture":
                continue  # A backend's own operators may not run in PyTorch.
            lowest = float("-inf")
        if lowest >= floor:
            continue
        if quantizes:
            return _Blame(
                "quantization-loss",
                f"The cause is quantization loss: the quantized graph has {lowest:.1f} dB in PyTorch, before lowering.",
                "Calibrate on more typical samples, use --keep-float or a more precise recipe, or lower the floor.",
            )
        if step == "capture":
            return _Blame(
                "wrong-capture",
                "The captured graph differs from the model already.",
                "Remove randomness, Python state and branches on sizes from forward, or narrow the dynamic range.",
            )
        skip = f"--skip-pass {stage.pass_name}" if stage.pass_name else "a recipe without it"
        cause = f"The cause is {step}: the graph is right before it and wrong after it."
        return _Blame("wrong-pass", cause, f"Export with {skip}.", stage.pass_name)
    return _Blame(
        "wrong-lowering",
        "The cause is a lowering fault: the graph is right in PyTorch, and the backend or runtime computes otherwise.",
        "Try another recipe, and report this to the backend's makers. --debug keeps the graph of each stage.",
    )
