"""Compare two saved programs, and judge the second against the first."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etx.data.sequences import BoundCall, Outputs
from etx.errors import UnavailableError, VerificationError
from etx.job.sequences import DEFAULT_MAX_SAMPLES, EMULATED_SAMPLES
from etx.program.signature import Signature, TensorSpec
from etx.runtime.child import Child
from etx.runtime.saved import answers, calls, contents
from etx.runtime.saved.contents import Saved
from etx.spec.records import Runner
from etx.verification import judge
from etx.verification.metrics import ErrorStats, compare

# Two quantizations of one model are each this far from it at best, and so a little farther from each other.
_MARGIN_DB, _HIGHEST_QUANTIZED_FLOOR_DB = 6.0, 30.0
_QUANTIZED_AGREEMENT = 0.9

Artifact = tuple[bytes, Mapping[str, Any] | None]


@dataclass(frozen=True)
class Settings:
    inputs: Path | None
    min_sqnr: float | None
    max_growth: float | None
    runner: Runner | None
    warn: Callable[[str], None]


def diff(first: Artifact, second: Artifact, settings: Settings) -> dict[str, Any]:
    """What ``etx diff --json`` prints. ``failures`` says which checks the second program fails."""
    with Child(keep=True) as child:
        old, new = (contents.read(*artifact, child) for artifact in (first, second))
        changes = list(_signature_changes(old, new))
        outputs = None if changes else _outputs(old, new, child, settings)
    growth = len(new.buffer) / len(old.buffer) - 1
    failures = [{"check": "signature", "cause": change} for change in changes]
    if settings.max_growth is not None and len(new.buffer) > len(old.buffer) * (1 + settings.max_growth):
        cause = f"The program grew by {growth:.1%}, and the budget is {settings.max_growth:.1%}."
        failures.append({"check": "size", "cause": cause})
    failures += [{"check": "outputs", "cause": cause} for cause in _lost_accuracy(outputs)]
    manifests = old.manifest or {}, new.manifest or {}
    return {
        "status": "failed" if failures else "passed",
        "failures": failures,
        "identical": old.buffer == new.buffer,
        "signature": changes,
        "size": {"a": len(old.buffer), "b": len(new.buffer), "growth": round(growth, 4)},
        "operators": _members(old.operators, new.operators),
        "backends": _members(old.backends, new.backends),
        "delegation": _changed(*map(_delegation, manifests)),
        "versions": _changed(*(manifest.get("versions") for manifest in manifests)),
        "settings": _changed(*map(_settings, manifests)),
        "outputs": outputs,
    }


def _signature_changes(old: Saved, new: Saved) -> Iterator[str]:
    for name in dict.fromkeys([*old.signatures, *new.signatures]):
        if name not in old.signatures or name not in new.signatures:
            yield f"The method {name} {'was added' if name in new.signatures else 'is gone'}."
            continue
        for side in ("inputs", "outputs"):
            pairs = itertools.zip_longest(*(getattr(saved.signatures[name], side) for saved in (old, new)))
            for index, pair in enumerate(pairs):
                before, after = (_described(spec, side, bool(old.manifest and new.manifest)) for spec in pair)
                if side == "outputs" and "None" in before + after and not (old.manifest and new.manifest):
                    before, after = before.partition(" ")[0], after.partition(" ")[0]
                if before != after:
                    yield f"{side[:-1].title()} {index} of {name} was {before}, and is {after}.".replace("None", "?")
    if not (old.manifest or new.manifest) and old.resizable != new.resizable:
        yield "Other inputs have dynamic shapes."
    if old.shares_state != new.shares_state:
        yield f"The methods {'now' if new.shares_state else 'no longer'} share state."


def _described(spec: TensorSpec | None, side: str, has_names: bool) -> str:
    """A program with no manifest has no names and no scales, and knows only the largest size of an input."""
    if spec is None:
        return "absent"
    if not has_names:
        return f"{spec.to_json()['dtype']} {spec.largest if side == 'inputs' else list(spec.shape)}"
    held = spec.encoding
    return f"{spec.name}: {spec}" + (
        f" as {held.dtype} with scale {held.scale:.7g} and zero point {held.zero_point}" if held else ""
    )


def _outputs(old: Saved, new: Saved, child: Child, settings: Settings) -> dict[str, Any] | None:
    known, runner = old if old.manifest or not new.manifest else new, settings.runner
    is_emulated = bool(runner and runner.is_emulated)
    if settings.inputs:
        most = EMULATED_SAMPLES if is_emulated else DEFAULT_MAX_SAMPLES
        made = calls.from_file(settings.inputs, known.signatures, bool(known.manifest), settings.warn, most + 1)
        if len(made) > most:
            settings.warn(f"Only the first {most} samples of {settings.inputs} were used.")
        made = made[:most]
    elif not (old.manifest and new.manifest):
        made = calls.made_up(known.signatures, known.manifest, (calls.LARGEST,) * 3)
    elif is_emulated or any("known_answers" in (saved.manifest or {}) for saved in (old, new)):
        made = calls.made_up(known.signatures, known.manifest)
    else:
        made = calls.made_up(known.signatures, known.manifest, (calls.SMALL, calls.SMALLEST, calls.LARGEST))
        if not any(map(_is_quantized, (old, new))):
            made += calls.made_up(known.signatures, known.manifest, (calls.SMALL,), is_wide=True)
    made = [
        BoundCall(call.label, call.method, answers.encoded(known.signatures[call.method], call.inputs)) for call in made
    ]
    are_recorded = bool(not settings.inputs and old.manifest and new.manifest)
    try:
        before = list(answers.of(old, made, child, runner, are_recorded))
        totals = _compared(known.signatures, made, before, answers.of(new, made, child, runner, are_recorded))
    except UnavailableError as error:
        if runner:
            raise
        if old.buffer != new.buffer and settings.min_sqnr is not None:
            raise VerificationError(
                f"The outputs cannot be compared. {error.cause}", error.remedy, code="cannot-verify"
            ) from error
        if old.buffer != new.buffer:
            settings.warn(f"The outputs were not compared. {error.cause}")
        return None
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
        "calls": len(made),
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


def _compared(
    signatures: Mapping[str, Signature], made: Sequence[BoundCall], before: Sequence[Outputs], after: Iterator[Outputs]
) -> dict[tuple[str, str], ErrorStats]:
    totals: dict[tuple[str, str], ErrorStats] = {}
    for call, *results in zip(made, before, after, strict=True):
        for spec, *pair in zip(signatures[call.method].outputs, *results, strict=True):
            wanted, got = (spec.encoding.decode(item) if spec.encoding else item for item in pair)
            is_alike = wanted.shape == got.shape
            stats = compare(wanted, got) if is_alike else ErrorStats(noise=float("inf"), elements=1)
            totals[call.method, spec.name] = totals.get((call.method, spec.name), ErrorStats()) + stats
    return totals


def _is_quantized(saved: Saved) -> bool:
    return bool(saved.manifest and saved.manifest["quantization"]["weight_share"])


def _floor(old: Saved) -> float:
    if old.manifest and _is_quantized(old):
        own = (old.manifest["verification"].get("sqnr_db") or 0) - _MARGIN_DB
        return round(min(max(own, judge.QUANTIZED_FLOOR_DB), _HIGHEST_QUANTIZED_FLOOR_DB), 1)
    is_half = any("float16" in spec.dtype for item in old.signatures.values() for spec in (*item.inputs, *item.outputs))
    return judge.HALF_FLOOR_DB if is_half else judge.FLOAT_FLOOR_DB


def _lost_accuracy(outputs: Mapping[str, Any] | None) -> Iterator[str]:
    if outputs is None:
        return
    floor = outputs["min_sqnr_db"]
    least = 1 if floor >= judge.FLOAT_FLOOR_DB else _QUANTIZED_AGREEMENT
    for item in outputs["each"]:
        name = f"{item['name']} of {item['method']}"
        if item["sqnr_db"] is not None and item["sqnr_db"] < floor:
            yield f"{name} has an SQNR of {item['sqnr_db']:.1f} dB against the first program's (floor {floor:g} dB)."
        elif item["agreement"] is not None and item["agreement"] < least:
            yield f"{name} equals the first program's in {item['agreement']:.1%} of its values (floor {least:.0%})."


def _members(old: Sequence[str], new: Sequence[str]) -> dict[str, list[str]]:
    return {"added": sorted(set(new) - set(old)), "removed": sorted(set(old) - set(new))}


def _changed(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """None if one of the programs has no manifest to say."""
    if old is None or new is None:
        return None
    return {key: {"a": old.get(key), "b": new.get(key)} for key in {**old, **new} if old.get(key) != new.get(key)}


def _delegation(manifest: Mapping[str, Any]) -> dict[str, int] | None:
    if not (section := manifest.get("delegation")):
        return None
    on_cpu = sum(entry["count"] for entry in section["fallback"])
    return {"partitions": section["partitions"], "delegated_ops": section["delegated_ops"], "fallback_ops": on_cpu}


def _settings(manifest: Mapping[str, Any]) -> dict[str, Any] | None:
    if not manifest:
        return None
    own = {key: manifest.get(key) for key in ("recipe", "passes", "keep_float", "keep_on_cpu")}
    source = found if isinstance(found := manifest.get("source"), Mapping) else {}
    labels = source.get("labels") and hashlib.sha256(repr(source["labels"]).encode()).hexdigest()[:8]
    for_apps = {"preprocessing": source.get("preprocessing"), "checksum of the labels": labels}
    for_apps |= {f"checksum of {name}": checksum[:8] for name, checksum in (manifest.get("files") or {}).items()}
    return own | manifest["options"] | for_apps | (manifest.get("constant_methods") or {})
