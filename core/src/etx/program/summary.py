"""Summarize a manifest in a few lines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


def headline(manifest: Mapping[str, Any]) -> str:
    return f"{size(manifest['bytes'])}, {manifest['recipe']}"


def rows(manifest: Mapping[str, Any], name: str = "OUT.pte") -> list[tuple[str, str]]:
    """Return the label and text of each line under the headline, for a program in the file ``name``."""
    found = [("delegation", _delegation(manifest["delegation"]))]
    quantization = manifest["quantization"]
    if quantization["weight_share"]:
        how = {
            "samples": f", calibrated on {count(quantization['calibration_samples'], 'sample')}",
            "built-in": ", calibrated on built-in samples",
            "example": ", calibrated on the example alone",
            "training": ", trained",
        }.get(quantization["calibration"], "")
        found.append(("quantized", f"{quantization['weight_share']:.0%} of the weights{how}"))
    if estimates := manifest.get("estimates"):
        found.append(("estimated", ", ".join(_estimate(key, value) for key, value in estimates.items())))
    if files := manifest.get("files"):
        found.append(("side files", f"{', '.join(files)}, in {name}.files"))
    return verification_rows(manifest["verification"], manifest["notes"], found)


def verification_rows(
    checked: Mapping[str, Any], notes: Sequence[str], between: Sequence[tuple[str, str]] = ()
) -> list[tuple[str, str]]:
    """Return the rows for the verdict and its metrics, then those in ``between``, and then the details and notes."""
    metrics = [(key, _metric(figures)) for key, figures in checked.get("metrics", {}).items()]
    found = [_verification(checked), *metrics, *between]
    if figures := checked.get("figures"):
        found.append(("measured", ", ".join(f"{key} {value}" for key, value in figures.items())))
    if covered := _coverage(checked):
        found.append(("also checked", covered))
    own = [checked["note"]] if checked["status"] == "passed" and checked["note"] else []
    return [*found, *(("note", note) for note in (*own, *notes))]


def _verification(section: Mapping[str, Any]) -> tuple[str, str]:
    if section["status"] != "passed":
        return "verification", f"{section['status']}. {section['note']}"
    figures = []
    if section.get("kl_divergence") is not None:
        figures += [f"KL divergence {section['kl_divergence']:.3g}", f"SQNR {section['sqnr_db']:.1f} dB"]
    elif section["sqnr_db"] is not None:
        figures += [f"SQNR {section['sqnr_db']:.1f} dB", f"largest error {section['max_abs_error']:.3g}"]
    if section["top1_agreement"] is not None:
        figures.append(f"top-1 agreement {section['top1_agreement']:.1%}")
    data = "the example" if section["data"] == "example" else count(section["samples"], f"{section['data']} sample")
    data = f"{count(section['tokens'], 'token')} of {data}" if section.get("tokens") else data
    return "verification", f"passed on {data} ({section['runner']}): {', '.join(figures)}"


def _metric(figures: Mapping[str, Any]) -> str:
    def span(key: str) -> str:
        return " (95% interval {:.4g} to {:.4g})".format(*figures[key]) if figures[key] else ""

    text = f"float {figures['float']:.4g}, program {figures['program']:.4g}{span('interval')}"
    text += f" on {count(figures['samples'], 'sample')}"
    if figures["max_drop"] is not None:
        text += f"; drop {figures['drop']:.3g}{span('drop_interval')}, budget {figures['max_drop']:g}"
    return text if figures["enough_samples"] else f"{text}; too few samples to tell"


def _coverage(section: Mapping[str, Any]) -> str:
    if not (coverage := section.get("coverage")):
        return ""
    parts = [part["sqnr_db"] for output in section["outputs"] for part in output["parts"]]
    sides = [(branch, side) for branch in coverage.get("branches", ()) for side in ("true", "false")]
    branches = [branch[side] or side in branch.get("probed", ()) for branch, side in sides]
    found: list[Any] = [
        parts and f"{count(len(parts), 'part')} of the outputs (worst {min(parts):.1f} dB)",
        coverage["values"] and f"{count(len(coverage['values']), 'probe')} of other values",
        coverage["sizes"] and count(coverage["sizes"], "other size"),
        coverage["calls"] and f"{count(coverage['calls'], 'call')} after a reset",
        coverage.get("sequences") and f"{count(coverage['sequences'], 'sequence')} of calls",
        branches and f"{sum(map(bool, branches))} of {len(branches)} branches taken",
        section.get("float_graph_sqnr_db") is not None and "the graph before quantization",
        *coverage["backend"],
    ]
    return ", ".join(filter(None, found))


def _delegation(section: Mapping[str, Any]) -> str:
    left = sum(entry["count"] for entry in section["fallback"])
    text = f"{section['delegated_ops']} of {section['delegated_ops'] + left} operators "
    has_kernels = section["delegated_ops"] and not section["partitions"]
    text += "on the backend's kernels" if has_kernels else f"in {count(section['partitions'], 'partition')}"
    if len(backends := section.get("backends") or {}) > 1:
        shares = (f"{name}: {own['delegated_ops']} in {own['partitions']}" for name, own in backends.items())
        text += f" ({', '.join(shares)})"
    names = [entry["op"].split(".")[1] for entry in section["fallback"]]
    where = "on portable ones" if has_kernels else "on portable kernels" if len(backends) > 1 else "on the CPU"
    return f"{text}; {where}: {', '.join(names[:4])}{', ...' if len(names) > 4 else ''}" if left else text


def _estimate(key: str, value: Any) -> str:
    if not isinstance(value, int | float):
        return f"{key} {value}"
    return f"{size(value)} {key.removesuffix('_bytes')}" if key.endswith("_bytes") else f"{value:,} {key}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def size(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
