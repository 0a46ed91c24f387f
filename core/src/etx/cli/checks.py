"""``etx verify`` and ``etx diff``, which check saved programs."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from etx.cache.failures import saving_inputs
from etx.cli import output, progress
from etx.errors import UsageError, VerificationError
from etx.job import export_arguments
from etx.job.flags import runner_flags
from etx.job.plan import check_request
from etx.program import manifest as manifests
from etx.program import summary
from etx.registry import catalog, metrics, versions
from etx.runtime import runners
from etx.spec.context import Context

_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("path", metavar="OUT.pte", type=_PATH)
@click.argument("model")
@export_arguments.verify_options
@click.option("--debug", is_flag=True, help="Show tracebacks and logs.")
@output.json_flag
def verify(path: Path, as_json: bool, **fields: Any) -> None:
    """Check a saved program against MODEL again: on other data, another runner or a newer runtime.

    MODEL and its samples are as for `etx export`. Sizes, floors and -M options are the export's unless they are given.
    The program need not be etx's, and its files are left as they are.
    """
    request = export_arguments.to_request(**fields)
    program, manifest = manifests.read_artifact(path)
    check_request(request)
    request = replace(request, metrics=metrics.resolve(request.metrics, request.max_drop), max_drop={})
    catalog.require("ExecuTorch", versions.checks())
    context = Context(recipe=manifest["recipe"] if manifest else "custom")
    try:
        with progress.working(request.debug) as report, saving_inputs(path.with_name(f"{path.name}.failed.npz")):
            from etx.pipeline.recheck import recheck

            section = recheck(program, manifest, request, context, report)
    finally:
        for message in context.warnings:
            output.warn(message)
    if as_json:
        output.print_json(section)
        for note in context.notes:
            click.echo(f"note: {note}", err=True)
    else:
        click.echo(f"{path}: checked against {request.model}")
        output.print_rows(summary.verification_rows(section, context.notes), indent="  ")


@click.command()
@click.argument("first", metavar="A.pte", type=_PATH)
@click.argument("second", metavar="B.pte", type=_PATH)
@click.option("--inputs", type=_PATH, help="Arrays, or a folder of them, in place of made-up inputs.")
@click.option("--min-sqnr", type=float, metavar="DB", help="Fail if B's outputs are farther from A's than this.")
@click.option("--max-growth", type=float, metavar="SHARE", help="Fail if B is larger by more, such as 0.05 for 5%.")
@runner_flags
@click.option("--debug", is_flag=True, help="Show tracebacks and logs.")
@output.json_flag
def diff(
    first: Path,
    second: Path,
    inputs: Path | None,
    min_sqnr: float | None,
    max_growth: float | None,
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
    if inputs and not inputs.exists():
        raise UsageError(f"The inputs {inputs} do not exist.", "Check the path.", code="missing-file")
    artifacts = [manifests.read_artifact(path) for path in (first, second)]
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
            from etx.verification.diff.outputs import Settings
            from etx.verification.diff.report import diff as compared

            result = compared(
                artifacts[0], artifacts[1], Settings(inputs, min_sqnr, max_growth, chosen, warnings.append)
            )
    finally:
        for message in dict.fromkeys(warnings):
            output.warn(message)
    if as_json:
        output.print_json(result)
    else:
        click.echo(f"{first} to {second}: {result['status']}{', the same bytes' * result['identical']}")
        output.print_rows(summary.diff_rows(result), indent="  ")
    for failure in result["failures"]:
        click.echo(f"error: {failure['cause']}", err=True)
    if result["failures"]:
        sys.exit(VerificationError.exit_code)
