"""Verify a saved program again, against its model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from etx.errors import VerificationError
from etx.job.method import Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.request import Floors, Request
from etx.registry import versions
from etx.runtime import runners
from etx.runtime.child import Child
from etx.spec.context import Context
from etx.steps.capture.load import load
from etx.steps.environment import exporting
from etx.steps.quantize import weights
from etx.verification import blame
from etx.verification.floors import FLOAT_FLOOR_DB, WARNING_DB
from etx.verification.verify import ProgramToVerify, verify
from etx_builtins.checking import contents, fingerprint
from etx_builtins.checking.contents import SavedProgram
from etx_builtins.checking.matching import match_methods
from etx_builtins.generation.sequences import DEFAULT_MAX_KL, floor_of

# A file with fewer bytes than this per weight of the model cannot hold the weights in float32.
_QUANTIZED_BYTES = 3
# The largest outlier to probe with if the manifest records none. It is then unknown how far the export's passes and
# backend spread an outlier, so this is no larger than the values of the other probes.
_SAFE_OUTLIER = 1024
# How far a program may fall below its SQNR at the export: on other data, and against a model with other weights.
_MARGIN_OTHER_DATA_DB, _MARGIN_OTHER_WEIGHTS_DB = 10.0, 3.0


def recheck(
    buffer: bytes,
    manifest: Mapping[str, Any] | None,
    plan: Plan,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """Verify the program, and return a ``verification`` section like that of a manifest.

    Warnings and notes go to the plan's context.
    """
    request, context, recorder = plan.request, plan.context, Recorder(False, True, progress)
    with exporting(plan), Child() as child:
        named = runners.named(request.runner, request.runner_options, progress)
        runner = runners.chosen(named, lambda: runners.runner_for(manifest), buffer)
        sources = load(plan, recorder)
        saved = contents.read(buffer, manifest, child)
        methods = match_methods(sources, saved, plan, recorder)
        if _is_quantized(saved, methods, request, context):
            methods = [replace(method, was_quantized=True) for method in methods]
        plan.plugins.answers("check_methods", methods=methods, plan=plan, recorder=recorder)
        earlier = manifest["verification"] if manifest else {}
        if changed := _changed_tensors(methods, manifest or {}):
            names = f": {_abbreviate([*changed.stored, *changed.computed])}" if any(changed) else ""
            message = f"The model's weights are not those that the program was made from{names}."
            context.warn(message, code="other-weights")
        _check_versions(manifest or {}, context)
        context.largest_outlier = (manifest or {}).get("largest_outlier") or _SAFE_OUTLIER
        floors = _floors(request, earlier, methods)
        _note_lowered(floors, request, methods, context)
        try:
            section = verify(ProgramToVerify(buffer, methods), runner, child, floors, plan, recorder)
        except VerificationError as error:
            if not manifest and request.min_sqnr is None and error.code == "wrong-program":
                error.remedy = f"If it is quantized, give its floor with --min-sqnr. {error.remedy}"
            raise
    if request.min_sqnr is None and section["sqnr_db"] is not None:
        if methods[0].was_quantized or (changed and earlier.get("sqnr_db") is not None):
            _check_against_export(section, manifest, bool(changed))
    if changed and changed.stored and request.min_sqnr is None:
        raise VerificationError(
            f"Verification failed: the model has other values in {_abbreviate(changed.stored)} than at the export. "
            "The samples do not show that, but other inputs may.",
            "Export the model again. To judge the program by its outputs alone, give a floor with --min-sqnr.",
            code="wrong-program",
        )
    before, now = earlier.get("sqnr_db"), section["sqnr_db"]
    if before is not None and now is not None and now < min(before - _MARGIN_OTHER_DATA_DB, FLOAT_FLOOR_DB):
        context.warn(f"The SQNR is {now:.1f} dB, and at the export it was {before:.1f} dB.", code="low-accuracy")
    return section


def _check_against_export(section: dict[str, Any], manifest: Mapping[str, Any] | None, has_other_weights: bool) -> None:
    """Raise an error if the SQNR is far below the export's, and otherwise record that stricter floor.

    The default floor of a quantized program is so low that a different classifier of the same classes can pass it.
    """
    before = manifest["verification"].get("sqnr_db") if manifest else None
    if before is None:
        floor, why = WARNING_DB, "for a quantized program with no earlier verdict"
        if section.get("kl_divergence") is not None:
            return
    elif has_other_weights:
        floor = min(before - _MARGIN_OTHER_WEIGHTS_DB, FLOAT_FLOOR_DB)
        why = f"as it had {before:.1f} dB against the weights that it was made from"
    else:
        floor, why = min(before - _MARGIN_OTHER_DATA_DB, WARNING_DB), f"as it had {before:.1f} dB at the export"
    if section["sqnr_db"] < floor:
        raise VerificationError(
            f"Verification failed: the SQNR is {section['sqnr_db']:.1f} dB (floor {floor:.3g} dB, {why}).\n"
            + blame.saved_program_error().cause,
            "Check MODEL and its options. If less is to be expected, set the floor with --min-sqnr.",
            code="wrong-program",
        )
    section["min_sqnr_db"] = round(max(section["min_sqnr_db"], floor), 2)


def _changed_tensors(methods: Sequence[Method], manifest: Mapping[str, Any]) -> fingerprint.Changes | None:
    """Return the tensors that changed since the export, or None if none did.

    An older manifest has one checksum for all weights, so the result then names no tensor.
    """
    if recorded := manifest.get("model_tensors"):
        return found if any(found := fingerprint.changes(methods, recorded)) else None
    is_same = manifest.get("model_weights") in (None, fingerprint.weights_checksum(methods))
    return None if is_same else fingerprint.Changes([], [])


def _abbreviate(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _is_quantized(saved: SavedProgram, methods: Sequence[Method], request: Request, context: Context) -> bool:
    if saved.manifest:
        simulated = saved.manifest["verification"].get("simulated_sqnr_db")
        return bool(saved.manifest["quantization"]["weight_share"]) or simulated is not None
    if request.min_sqnr is not None and request.min_sqnr < FLOAT_FLOOR_DB:
        return True
    count = max(weights.count(method.program).total for method in methods)
    is_small = len(saved.buffer) < _QUANTIZED_BYTES * count and not any(method.is_half for method in methods)
    if found := is_small or any("quantize" in name for name in saved.operators):
        context.note("The program is taken to be quantized, by its size or its operators. --min-sqnr sets its floor.")
    return found


def _floors(request: Request, earlier: Mapping[str, Any], methods: Sequence[Method]) -> Floors:
    """Return the floors of this check. A floor that the request does not set is taken from the export."""

    def chosen(given: float | None, key: str, usual: float | None) -> float | None:
        stored = earlier.get(key)
        return stored if given is None and isinstance(stored, int | float) and stored != usual else given

    return Floors(
        min_sqnr=chosen(request.min_sqnr, "min_sqnr_db", floor_of(methods, Floors())),
        min_agreement=chosen(request.min_agreement, "min_agreement", None),
        max_kl=chosen(request.max_kl, "max_kl", DEFAULT_MAX_KL),
        metrics=request.metrics,
    )


def _note_lowered(floors: Floors, request: Request, methods: Sequence[Method], context: Context) -> None:
    """Add a note for each relaxed floor that comes from the manifest, so that a file cannot relax one unnoticed."""
    if request.min_sqnr is None and floors.min_sqnr is not None and floors.min_sqnr < floor_of(methods, Floors()):
        context.note(f"As at the export, the floor is lowered: --min-sqnr {floors.min_sqnr:g}.")
    if request.max_kl is None and floors.max_kl is not None and floors.max_kl > DEFAULT_MAX_KL:
        context.note(f"As at the export, the limit is raised: --max-kl {floors.max_kl:g}.")
    if request.min_agreement is None and floors.min_agreement is not None:
        context.note(f"As at the export: --min-agreement {floors.min_agreement:g}.")


def _check_versions(manifest: Mapping[str, Any], context: Context) -> None:
    made_with, installed = manifest.get("versions", {}).get("executorch"), versions.installed("executorch")
    if made_with and made_with != installed:
        context.note(f"The program was exported with ExecuTorch {made_with}, and ran on {installed}.")
