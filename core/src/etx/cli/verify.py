"""``etx verify``."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from etx.cache.failures import saving_inputs
from etx.cli import output, progress
from etx.job import export_arguments
from etx.job.plan import check_request
from etx.program import manifest as manifests
from etx.program import summary
from etx.registry import catalog, metrics, versions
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
    program, manifest, _ = manifests.read_with_files(path)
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
