"""``etx run``."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from etx.cli import output, progress
from etx.errors import UsageError
from etx.job.flags import runner_flags
from etx.program import artifact
from etx.program import manifest as manifests
from etx.registry import catalog, versions
from etx.runtime import runners

_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("path", metavar="OUT.pte", type=_PATH)
@click.option("--inputs", required=True, type=_PATH, metavar="IN.npz", help="Arrays by input name: one call or many.")
@click.option(
    "-o", "--output", "destination", required=True, type=_PATH, metavar="OUT.npz", help="Where to write the outputs."
)
@click.option("--method", metavar="NAME", help="The method to run, if the program has several.")
@runner_flags
@click.option("--debug", is_flag=True, help="Show tracebacks.")
@output.json_flag
def run(
    path: Path,
    inputs: Path,
    destination: Path,
    method: str | None,
    runner: str | None,
    runner_options: Mapping[str, Any],
    debug: bool,
    as_json: bool,
) -> None:
    """Run a program on this machine or a runner, and save its outputs by name."""
    program, manifest = manifests.read_artifact(path)
    if not inputs.is_file():
        raise UsageError(f"The file {inputs} does not exist.", "Check the path.", code="missing-file")
    if destination.resolve() in (path.resolve(), inputs.resolve(), manifests.path_for(path).resolve()):
        raise UsageError(
            f"{destination} is an input of this run.", "Write the outputs to another file.", code="cannot-write"
        )
    artifact.check_writable(destination)
    catalog.require("ExecuTorch", versions.checks())
    warnings = [] if manifest else [manifests.missing(path)]
    try:
        with progress.working(debug) as report:
            chosen = runners.named(runner, runner_options, report)
            report("Running")
            from etx.runtime.saved.files import run_on_file, to_npz

            arrays = run_on_file(program, manifest, method, inputs, warnings.append, chosen)
            artifact.write_files({destination: to_npz(arrays)})
    finally:
        for message in dict.fromkeys(warnings):
            output.warn(message)
    if as_json:
        output.print_json(
            [{"name": name, "dtype": str(array.dtype), "shape": array.shape} for name, array in arrays.items()]
        )
    else:
        click.echo(
            f"{destination}: "
            + ", ".join(f"{name} {array.dtype} {list(array.shape)}" for name, array in arrays.items())
        )
