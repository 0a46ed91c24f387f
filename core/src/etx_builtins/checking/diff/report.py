"""Compare two saved programs, and judge the second against the first."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from etx.runtime.child import Child
from etx_builtins.checking import contents
from etx_builtins.checking.diff.outputs import Settings, compare_outputs, lost_accuracy
from etx_builtins.checking.diff.signatures import signature_changes

Artifact = tuple[bytes, Mapping[str, Any] | None]


def diff(first: Artifact, second: Artifact, settings: Settings) -> dict[str, Any]:
    """Return the report that ``etx diff --json`` prints. Its ``failures`` lists the checks that ``second`` fails."""
    with Child(keep=True) as child:
        old, new = (contents.read(*artifact, child) for artifact in (first, second))
    changes = list(signature_changes(old, new))
    outputs = None if changes or settings.skips_outputs else compare_outputs(old, new, settings)
    growth = len(new.buffer) / len(old.buffer) - 1
    failures = [{"check": "signature", "cause": change} for change in changes]
    if settings.max_growth is not None and len(new.buffer) > len(old.buffer) * (1 + settings.max_growth):
        cause = f"The program grew by {growth:.1%}, and the budget is {settings.max_growth:.1%}."
        failures.append({"check": "size", "cause": cause})
    failures += [{"check": "outputs", "cause": cause} for cause in lost_accuracy(outputs)]
    manifests = old.manifest or {}, new.manifest or {}
    return {
        "status": "failed" if failures else "passed",
        "failures": failures,
        "identical": old.buffer == new.buffer,
        "signature": changes,
        "size": {"a": len(old.buffer), "b": len(new.buffer), "growth": round(growth, 4)},
        "operators": _added_and_removed(old.operators, new.operators),
        "backends": _added_and_removed(old.backends, new.backends),
        "delegation": _changed_values(*map(_delegation, manifests)),
        "versions": _changed_values(*(manifest.get("versions") for manifest in manifests)),
        "settings": _changed_values(*map(_settings, manifests)),
        "outputs": outputs,
    }


def _added_and_removed(old: Sequence[str], new: Sequence[str]) -> dict[str, list[str]]:
    return {"added": sorted(set(new) - set(old)), "removed": sorted(set(old) - set(new))}


def _changed_values(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return the keys whose values differ, or None if one of the programs has no manifest."""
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
    own = {key: manifest.get(key) for key in ("recipe", "cpu_recipe", "passes", "keep_float", "keep_on_cpu")}
    source = found if isinstance(found := manifest.get("source"), Mapping) else {}
    labels = source.get("labels") and hashlib.sha256(repr(source["labels"]).encode()).hexdigest()[:8]
    for_apps = {"preprocessing": source.get("preprocessing"), "checksum of the labels": labels}
    for_apps |= {f"checksum of {name}": checksum[:8] for name, checksum in (manifest.get("files") or {}).items()}
    return own | manifest["options"] | for_apps | (manifest.get("constant_methods") or {})
