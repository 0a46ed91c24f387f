"""One export as a row of figures: making rows, timing them, and marking the best."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import etx
from etx_plugin_workbench.workers import session

Row = dict[str, Any]

FIGURES = ("bytes", "sqnr_db", "top1_agreement", "delegated_share", "latency_ms", "cycles")
_BENCH_TIMEOUT = 900


def of_manifest(manifest: Mapping[str, Any]) -> Row:
    verification, delegation = manifest["verification"], manifest["delegation"]
    # Conversions at a partition's edge are no work that a backend refused.
    left = sum(entry["count"] for entry in delegation["fallback"] if not entry["op"].startswith("quantized_decomposed"))
    return {
        "status": verification["status"],
        "reason": verification["note"] if verification["status"] != "passed" else "",
        **{key: manifest[key] for key in ("bytes", "sha256", "options", "warnings", "warning_codes")},
        **{key: verification[key] for key in ("sqnr_db", "top1_agreement", "samples")},
        **{key: verification[key] for key in ("kl_divergence", "metrics") if key in verification},
        "delegated_share": round(delegation["delegated_ops"] / (delegation["delegated_ops"] + left or 1), 4),
        "weight_share": manifest["quantization"]["weight_share"],
        "latency_ms": None,
        "cycles": manifest.get("estimates", {}).get("cycles"),
        **{key: delegation[key] for key in ("partitions", "fallback", "map")},
    }


def named(recipe: str, outcome: Mapping[str, Any]) -> Row:
    """With every figure, so that a reader need not ask which kind of row it has."""
    internal = ("files_read", "pass_name", "raised")
    kept = {key: value for key, value in outcome.items() if key not in internal}
    return {"recipe": recipe, "status": None, **dict.fromkeys(FIGURES), **kept}


def has_program(row: Mapping[str, Any]) -> bool:
    return row.get("bytes") is not None


def raise_if_nothing_ran(rows: Sequence[Row]) -> None:
    """A model or samples that are wrong fail every recipe in one way, and are better said once."""
    tried = [row for row in rows if row["status"] != "unavailable"]
    if tried and all(row.get("exit_code") == 2 for row in tried) and len({row["reason"] for row in tried}) == 1:
        raise etx.UsageError(tried[0]["reason"], tried[0]["remedy"], code=tried[0]["code"])


def add_latencies(programs: Iterable[tuple[Row, Path]]) -> None:
    """One after another, on one thread. A program for a backend that this host lacks gets none.

    The lower of two rounds counts, so that a busy moment of the machine does not decide the ranking.
    """
    timed = [(row, path) for row, path in programs if has_program(row) and row["cycles"] is None]
    with session(_BENCH_TIMEOUT) as call:
        for row, path in timed:
            outcome = call("bench", path=str(path))
            row["latency_ms"] = outcome.get("latency_ms")
            if outcome.get("status") == "failed":
                row["warnings"].append(f"It could not be timed. {outcome['reason']}")
        for row, path in timed if len(timed) > 1 else ():
            if row["latency_ms"] and (again := call("bench", path=str(path)).get("latency_ms")):
                row["latency_ms"] = min(row["latency_ms"], again)


def clock(row: Mapping[str, Any]) -> str | None:
    """Which figure says how fast it is. Rows with different ones cannot be ranked."""
    return next((key for key in ("cycles", "latency_ms") if row.get(key) is not None), None)


def error(row: Mapping[str, Any]) -> float:
    """To rank by: the KL divergence of a program that generates, and else the noise in decibels."""
    return row.get("kl_divergence", -(row["sqnr_db"] or 0))


def mark_best(rows: Sequence[Row]) -> None:
    """``best`` is set where no comparable row is at least as small, accurate and fast, and better in one."""

    def costs(row: Row) -> tuple[float, ...]:
        # Cycles leave out what stays on the CPU.
        left = -row["delegated_share"] if clock(row) != "latency_ms" else 0
        drops = (figures["drop"] for figures in row.get("metrics", {}).values())
        return row["bytes"], error(row), -(row["top1_agreement"] or 0), row.get(clock(row) or "", 0), left, *drops

    def beats(other: Row, row: Row) -> bool:
        pairs = list(zip(costs(other), costs(row), strict=True))
        return clock(other) == clock(row) and all(a <= b for a, b in pairs) and any(a < b for a, b in pairs)

    passed = [row for row in rows if row["status"] == "passed"]
    for row in rows:
        row["best"] = row["status"] == "passed" and not any(beats(other, row) for other in passed)
