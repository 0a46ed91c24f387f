"""``etx verify``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from etx.cli import output, progress
from etx.job import export_arguments
from etx.program import manifest as manifests
from etx.program import summary
from etx.registry import catalog, versions
from etx.spec.context import Context
from etx_builtins.checking.planning import plan_recheck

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
    from etx_builtins.cache.failures import saving_inputs

    request = export_arguments.to_request(**fields)
    program, manifest, _ = manifests.read_with_files(path)
    context = Context(recipe=manifest["recipe"] if manifest else "custom")
    plan = plan_recheck(request, manifest, context)
    catalog.require("ExecuTorch", versions.checks())
    try:
        with progress.working(request.debug) as report, saving_inputs(path.with_name(f"{path.name}.failed.npz")):
            from etx_builtins.checking.recheck import recheck

            section = recheck(program, manifest, plan, report)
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
