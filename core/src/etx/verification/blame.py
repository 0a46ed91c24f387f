"""Find the step that made a result wrong, by running each step's graph in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from etx.data.samples import Sample
from etx.errors import EtxError, VerificationError, boundary
from etx.graph import programs
from etx.job.method import Method, StageGraph
from etx.steps.quantize import weights
from etx.verification.expectation import Start

MORE_PRECISION = "Calibrate on more typical samples, or use --keep-float or a more precise recipe."


def failure(
    method: Method,
    problem: str,
    calls: Sequence[Sample],
    is_wrong: Callable[[Start], bool],
    stages: Sequence[StageGraph] | None = None,
) -> VerificationError:
    """Return the error for a failed verification, with the step that caused it.

    ``calls`` reproduce the ``problem``, and ``is_wrong`` tells whether a graph has it too. ``stages`` are the graphs to
    try in order, and default to all of the method's.
    """
    suspects = method.stages if stages is None else stages
    error = saved_program_error() if method.is_saved else _blame(suspects, is_wrong, any_loss=stages is None)
    name = "" if method.name == "forward" else f" of {method.name}"
    error.cause = f"Verification{name} failed: {problem}.\n{error.cause}"
    error.args = (error.cause, error.remedy)
    return with_inputs(error, method, calls)


def with_inputs(error: VerificationError, method: Method, calls: Sequence[Sample]) -> VerificationError:
    """Attach the inputs of ``calls`` to ``error``, so that they can be saved to reproduce the failure."""
    names = [spec.name for spec in method.signature.inputs]
    error._calls = [dict(zip(names, call.tensors, strict=True)) for call in calls]
    return error


def _blame(stages: Sequence[StageGraph], is_wrong: Callable[[Start], bool], any_loss: bool) -> VerificationError:
    quantized = not any_loss
    for stage in stages:
        quantizes = not quantized and weights.is_quantized(stage.program)
        quantized |= quantizes
        try:
            with boundary(stage.step):
                if not is_wrong(functools.partial(programs.eager, stage.program)):
                    continue
        except EtxError:
            if stage.step != "capture":
                continue  # A backend's own operators may not run in PyTorch.
        return quantization_error() if quantizes else stage_error(stage)
    return lowering_error()


def quantization_error() -> VerificationError:
    error = VerificationError(
        "The cause is quantization loss: the quantized graph is no better in PyTorch, before lowering.",
        f"{MORE_PRECISION} Or lower the floor.",
        code="quantization-loss",
    )
    error.is_quantization_loss = True
    return error


def stage_error(stage: StageGraph) -> VerificationError:
    """Return the error that blames the capture or the pass that produced ``stage``."""
    if stage.step == "capture":
        return VerificationError(
            "The captured graph differs from the model already.",
            "Remove randomness, Python state and branches on sizes from forward, or narrow the dynamic range.",
            code="wrong-capture",
        )
    skip = f"--skip-pass {stage.pass_name}" if stage.pass_name else "a recipe without it"
    cause = f"The cause is {stage.step}: the graph is right before it and wrong after it."
    error = VerificationError(cause, f"Export with {skip}.", code="wrong-pass")
    error.pass_name = stage.pass_name
    return error


def saved_program_error() -> VerificationError:
    """Return the error for a saved program, whose steps are not available to blame."""
    return VerificationError(
        "The program is another model's, or less accurate on this data or this runner than its floor allows.",
        "Check MODEL and its options. `etx export` with the same flags names the step that is to blame.",
        code="wrong-program",
    )


def lowering_error() -> VerificationError:
    return VerificationError(
        "The cause is a lowering fault: the graph is right in PyTorch, and the backend or runtime computes otherwise.",
        "Try another recipe, and report this to the backend's makers. --debug keeps the graph of each stage.",
        code="wrong-lowering",
    )
