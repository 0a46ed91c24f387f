"""This is the command ``etx export``."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import click

from etx.cli import output, progress
from etx.errors import EtxError
from etx.job import export_arguments
from etx.pipeline.start import start
from etx.program import debug_files
from etx.program.artifact import ExportResult
from etx.spec.context import Context


@click.command()
@export_arguments.options
def export(path: str, no_cache: bool, as_json: bool, **fields: Any) -> None:
    """Export MODEL to a verified program, with its manifest beside it.

    MODEL is demo:digits, file.py:factory, package.module:factory, model.pt2, or a plugin's scheme. A factory
    returns a module, or (module, example_inputs). Samples are a .npz, .npy, .safetensors or .pt file, or a
    folder of them. A plugin may read other kinds, such as images and text.
    """
    # Set this before torch loads. Threads that spin while they wait make fitting ten times slower on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    request = export_arguments.to_request(**fields)
    target = ExportResult.destination(path, request.model, (request.calibration, request.evaluation))
    request = dataclasses.replace(request, use_cache=not no_cache, destination=target)
    context, graphs = Context(), dict[str, bytes]()
    try:
        with progress.working(request.debug) as report:
            result = start(request, context, report, graphs)
            result.save(target)
    except EtxError:
        if graphs:
            click.echo(f"The graphs so far are in {debug_files.save(target, graphs)}", err=True)
        raise
    finally:
        for message in context.warnings:
            output.warn(message)
    if as_json:
        output.print_json(result.manifest | {"cached": result.is_cached})
    else:
        output.print_summary(target, result.manifest, cached=result.is_cached)
