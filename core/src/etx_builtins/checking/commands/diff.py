"""``etx diff``."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from etx.cli import output, progress
from etx.errors import UsageError, VerificationError
from etx.job.flags import runner_flags
from etx.program import manifest as manifests
from etx.program import summary
from etx.registry import catalog, versions
from etx.runtime import runners

_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("first", metavar="A.pte", type=_PATH)
@click.argument("second", metavar="B.pte", type=_PATH)
@click.option("--inputs", type=_PATH, help="Arrays, or a folder of them, in place of made-up inputs.")
@click.option("--min-sqnr", type=float, metavar="DB", help="Fail if B's outputs are farther from A's than this.")
@click.option("--max-growth", type=float, metavar="SHARE", help="Fail if B is larger by more, such as 0.05 for 5%.")
@click.option("--no-outputs", is_flag=True, help="Do not run the programs: compare all but their outputs.")
@runner_flags
@click.option("--debug", is_flag=True, help="Show tracebacks and logs.")
@output.json_flag
def diff(
    first: Path,
    second: Path,
    inputs: Path | None,
    min_sqnr: float | None,
    max_growth: float | None,
    no_outputs: bool,
    runner: str | None,
    runner_options: Mapping[str, Any],
    debug: bool,
    as_json: bool,
) -> None:
    """Show how B differs from A. The exit code is 3 if B has another signature, other outputs, or grew too much."""
    if min_sqnr is not None and not math.isfinite(min_sqnr):
        raise UsageError(f"The lowest SQNR is {min_sqnr}.", "Give a number of decibels, such as 25.")
    if max_growth is not None and not -1 < max_growth < math.inf:
        raise UsageError(f"The most growth is {max_growth}.", "Give a share, such as 0.05 for 5%.")
    if no_outputs and (inputs or runner or min_sqnr is not None):
        raise UsageError("--no-outputs runs nothing, so --inputs, --runner and --min-sqnr are of no use.", "Drop one.")
    if inputs and not inputs.exists():
        raise UsageError(f"The inputs {inputs} do not exist.", "Check the path.", code="missing-file")
    artifacts = [manifests.read_with_files(path)[:2] for path in (first, second)]
    catalog.require("ExecuTorch", versions.checks())
    warnings = [
        manifests.missing(path) for path, (_, found) in zip((first, second), artifacts, strict=True) if not found
    ]
    if max_growth is not None and max_growth >= 1:
        warnings.append(f"The budget of growth is {max_growth:.0%}. For {max_growth:g}%, give {max_growth / 100:g}.")
    try:
        with progress.working(debug) as report:
            chosen = runners.named(runner, runner_options, report)
            report("Comparing")
            from etx_builtins.checking.diff.outputs import Settings
            from etx_builtins.checking.diff.report import diff as compared

            settings = Settings(inputs, min_sqnr, max_growth, chosen, warnings.append, no_outputs)
            result = compared(artifacts[0], artifacts[1], settings)
    finally:
        for message in dict.fromkeys(warnings):
            output.warn(message)
    if as_json:
        output.print_json(result)
    else:
        click.echo(f"{first} to {second}: {result['status']}{', the same bytes' * result['identical']}")
        output.print_rows(_rows(result), indent="  ")
    for failure in result["failures"]:
        click.echo(f"error: {failure['cause']}", err=True)
    if result["failures"]:
        sys.exit(VerificationError.exit_code)


def _rows(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    sizes, outputs = result["size"], result["outputs"]
    found = [
        ("signature", "changed" if result["signature"] else "the same"),
        ("size", f"{summary.size(sizes['a'])} to {summary.size(sizes['b'])} ({sizes['growth']:+.1%})"),
    ]
    for key in ("operators", "backends"):
        changes = [f"{how} {', '.join(names)}" for how, names in result[key].items() if names]
        found.append((key, "; ".join(changes) or "the same"))
    for key in ("delegation", "versions", "settings"):
        changes = [f"{name} {_change(pair['a'], pair['b'])}" for name, pair in (result[key] or {}).items()]
        found.append((key, "unknown without a manifest" if result[key] is None else "; ".join(changes) or "the same"))
    if outputs is None:
        return [*found, ("outputs", "not compared")]
    agreements = [item["agreement"] for item in outputs["each"] if item["agreement"] is not None]
    figures = [f"{min(agreements):.1%} of the integers agree"] if agreements else []
    if (sqnr := outputs["sqnr_db"]) is not None:
        figures.insert(0, f"SQNR {sqnr:.1f} dB (floor {outputs['min_sqnr_db']:g} dB)")
    calls = summary.count(outputs["calls"], "made-up call" if outputs["data"] == "made-up" else "sample")
    return [*found, ("outputs", f"{', '.join(figures)}, on {calls}")]


def _change(old: Any, new: Any) -> str:
    if isinstance(old, list) and isinstance(new, list) and sorted(map(str, old)) != sorted(map(str, new)):
        return " ".join(
            [*(f"+{item}" for item in new if item not in old), *(f"-{item}" for item in old if item not in new)]
        )
    return f"{old} to {new}"
