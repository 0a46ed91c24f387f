"""Run two programs on the same inputs, and judge the second's outputs against the first's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etx.data.sequences import BoundCall, Outputs
from etx.errors import RunError, UnavailableError, VerificationError
from etx.job.selection import DEFAULT_MAX_SAMPLES, EMULATED_SAMPLES
from etx.program.signature import Signature
from etx.runtime.child import Child
from etx.spec.records import Runner
from etx.verification.error_stats import ErrorStats, compare
from etx.verification.floors import FLOAT_FLOOR_DB, HALF_FLOOR_DB, QUANTIZED_FLOOR_DB
from etx_builtins.checking import answers, calls, made_up
from etx_builtins.checking.contents import SavedProgram

# Each of two quantizations of a model has its own error against it, so they are a little farther from each other.
_MARGIN_DB, _HIGHEST_QUANTIZED_FLOOR_DB = 6.0, 30.0
_QUANTIZED_AGREEMENT = 0.9

# The error statistics of each output, keyed by the names of the method and the output.
_Totals = dict[tuple[str, str], ErrorStats]


@dataclass(frozen=True)
class Settings:
    """The options of ``etx diff``."""

    inputs: Path | None
    min_sqnr: float | None
    max_growth: float | None
    runner: Runner | None
    warn: Callable[[str], None]
    skips_outputs: bool = False


def compare_outputs(old: SavedProgram, new: SavedProgram, settings: Settings) -> dict[str, Any] | None:
    """Compare the outputs of two programs that have the same signatures, and return the report's ``outputs``.

    The result is None if the programs are identical and cannot run here.
    """
    known, runner = old if old.manifest or not new.manifest else new, settings.runner

    def attempt(ranges: made_up.Ranges | None, child: Child) -> tuple[int, _Totals | RunError]:
        """Compare on these ranges. An error of the second program is returned, so that no other ranges are tried."""
        made = _calls_from_file(known, settings) if settings.inputs else _made_up_calls(old, new, known, ranges, runner)
        made = answers.encode_calls(known.signatures, made)
        before = list(answers.outputs_of(old, made, child, runner))
        try:
            return len(made), _compare_calls(
                known.signatures, made, before, answers.outputs_of(new, made, child, runner)
            )
        except RunError as error:
            return len(made), error

    try:
        count, totals = answers.try_ranges(
            attempt, [None] if settings.inputs else answers.ranges_to_try([known, new], runner)
        )
        if isinstance(totals, RunError):
            raise totals
    except RunError as error:
        if not settings.inputs:
            error.remedy = f"If the programs take only certain values, give some with --inputs. {error.remedy}"
        raise
    except UnavailableError as error:
        if runner:
            raise
        if old.buffer == new.buffer:
            return None
        raise VerificationError(
            f"The outputs cannot be compared here, so they were not compared. {error.cause}",
            f"{error.remedy} With --no-outputs, the rest is compared.",
            code="cannot-verify",
        ) from error
    if old.buffer != new.buffer and not any(
        stats.elements or stats.decisions or stats.noise for stats in totals.values()
    ):
        raise VerificationError(
            "Both programs give only NaN or empty outputs, so nothing can be compared.",
            "Give real inputs with --inputs.",
            code="cannot-verify",
        )
    floats = [stats.sqnr_db for stats in totals.values() if not stats.decisions]
    return {
        "data": "inputs" if settings.inputs else "made-up",
        "calls": count,
        "sqnr_db": round(min(floats), 2) if floats else None,
        "min_sqnr_db": _floor(old) if settings.min_sqnr is None else settings.min_sqnr,
        "each": [
            {
                "method": method,
                "name": name,
                "sqnr_db": None if stats.decisions else round(stats.sqnr_db, 2),
                "agreement": stats.agreement,
            }
            for (method, name), stats in totals.items()
        ],
    }


def _calls_from_file(known: SavedProgram, settings: Settings) -> list[BoundCall]:
    assert settings.inputs
    most = EMULATED_SAMPLES if settings.runner and settings.runner.is_emulated else DEFAULT_MAX_SAMPLES
    made = calls.from_file(settings.inputs, known.signatures, bool(known.manifest), settings.warn, most + 1)
    if len(made) > most:
        settings.warn(f"Only the first {most} samples of {settings.inputs} were used.")
    return made[:most]


def _made_up_calls(
    old: SavedProgram, new: SavedProgram, known: SavedProgram, ranges: made_up.Ranges | None, runner: Runner | None
) -> list[BoundCall]:
    has_manifests = bool(old.manifest and new.manifest)
    is_recorded = any("known_answers" in (saved.manifest or {}) for saved in (old, new))
    if has_manifests and (is_recorded or (runner and runner.is_emulated)):
        return made_up.calls(known.signatures, known.manifest, ranges=ranges)
    is_slow = (runner and runner.is_emulated) or (known.manifest or {}).get("logits_method")
    more = 0 if is_slow else min(made_up.calls_for_vocabularies(known.signatures, ranges), DEFAULT_MAX_SAMPLES)
    places = (made_up.SMALL, made_up.SMALLEST) if has_manifests else (made_up.LARGEST,) * 2
    made = made_up.calls(known.signatures, known.manifest, (*places, *[made_up.LARGEST] * max(more, 1)), ranges)
    if has_manifests and not any(map(_is_quantized, (old, new))):
        made += made_up.calls(known.signatures, known.manifest, (made_up.SMALL,), is_normal=True)
    return made


def _compare_calls(
    signatures: Mapping[str, Signature], made: Sequence[BoundCall], before: Sequence[Outputs], after: Iterator[Outputs]
) -> _Totals:
    totals: _Totals = {}
    for call, *results in zip(made, before, after, strict=True):
        for spec, *pair in zip(signatures[call.method].outputs, *results, strict=True):
            wanted, got = (spec.encoding.decode(item) if spec.encoding else item for item in pair)
            is_alike = wanted.shape == got.shape
            stats = compare(wanted, got) if is_alike else ErrorStats(noise=float("inf"), elements=1)
            totals[call.method, spec.name] = totals.get((call.method, spec.name), ErrorStats()) + stats
    return totals


def _is_quantized(saved: SavedProgram) -> bool:
    return bool(saved.manifest and saved.manifest["quantization"]["weight_share"])


def _floor(old: SavedProgram) -> float:
    """Return the default floor for the SQNR of the second program against the first."""
    if old.manifest and _is_quantized(old):
        own = (old.manifest["verification"].get("sqnr_db") or 0) - _MARGIN_DB
        return round(min(max(own, QUANTIZED_FLOOR_DB), _HIGHEST_QUANTIZED_FLOOR_DB), 1)
    is_half = any(signature.is_half for signature in old.signatures.values())
    return HALF_FLOOR_DB if is_half else FLOAT_FLOOR_DB


def lost_accuracy(outputs: Mapping[str, Any] | None) -> Iterator[str]:
    """Yield a sentence for each output that falls below its floor."""
    if outputs is None:
        return
    floor = outputs["min_sqnr_db"]
    least = 1 if floor >= FLOAT_FLOOR_DB else _QUANTIZED_AGREEMENT
    for item in outputs["each"]:
        name = f"{item['name']} of {item['method']}"
        if item["sqnr_db"] is not None and item["sqnr_db"] < floor:
            yield f"{name} has an SQNR of {item['sqnr_db']:.1f} dB against the first program's (floor {floor:g} dB)."
        elif item["agreement"] is not None and item["agreement"] < least:
            yield f"{name} equals the first program's in {item['agreement']:.1%} of its values (floor {least:.0%})."
