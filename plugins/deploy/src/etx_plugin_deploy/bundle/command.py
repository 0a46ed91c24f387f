"""This module defines the command ``etx bundle``."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import click

import etx
from etx_plugin_deploy.bundle import folder, platforms

_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("path", metavar="OUT.pte", type=_PATH)
@click.option(
    "--for", "target", required=True, type=click.Choice(["cpp", "android", "firmware"]), help="What to write."
)
@click.option("-o", "--output", "destination", required=True, type=_PATH, metavar="DIR", help="The folder to write.")
@click.option("--inputs", type=_PATH, metavar="IN.npz", help="Take the self-test's inputs from here, not made up.")
@click.option(
    "--answers-from",
    type=_PATH,
    metavar="CPU.pte",
    help="Take the self-test's outputs from this verified float32 program of the same model.",
)
@click.option(
    "--android-library",
    "android_libraries",
    multiple=True,
    metavar="GROUP:NAME:VERSION",
    help="Depend on your own build of ExecuTorch's Android library, which has the program's backends.",
)
@etx.runner_flags
@click.option(
    "--force", is_flag=True, help="Write into a folder that has files. Your edits and your own files are kept."
)
@click.option("--debug", is_flag=True, help="Show tracebacks and logs.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON value.")
def bundle(
    path: Path,
    target: str,
    destination: Path,
    inputs: Path | None,
    answers_from: Path | None,
    android_libraries: tuple[str, ...],
    runner: str | None,
    runner_options: dict[str, Any],
    force: bool,
    debug: bool,
    as_json: bool,
) -> None:
    """Write a project around a program: a typed wrapper or C headers, a README, and a self-test."""
    if android_libraries and target != "android":
        raise etx.UsageError(f"--android-library does not apply to --for {target}.", "Drop it.")
    folder.check(destination, force)
    result = etx.ExportResult.read(path)
    platforms.check(result.manifest, target)
    chosen = etx.get_runner(runner, **runner_options) if runner else None
    from etx_plugin_deploy.bundle import description

    writer = importlib.import_module(f"{__package__}.{target}")
    with (
        etx.Progress(sys.stderr) as progress,
        contextlib.nullcontext() if debug else contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(record=True, action="always", category=etx.EtxWarning) as caught,
    ):
        options = {"own_libraries": android_libraries} if target == "android" else {}
        writer.check(result, **options)
        progress("Running the program for its self-test")
        described = description.describe(path, result, inputs, chosen, answers_from, target)
        files = writer.files(described, progress, **options)
        folder.write(destination, files, force, f"{described.identifier} for {target}")
    said = list(dict.fromkeys(str(item.message) for item in caught if item.category is etx.EtxWarning))
    for message in said:
        click.echo(f"warning: {message}", err=True)
    if as_json:
        listing = {"folder": str(destination), "for": target, "files": sorted(files), "warnings": said}
        click.echo(json.dumps(listing | {"self_test_calls": len(described.calls)}, indent=2))
    else:
        click.echo(f"{destination}: a bundle for {target}, with {len(described.calls)} calls in its self-test")
        click.echo(f"  {writer.next_step(destination)}")
