"""``etx export``."""

from __future__ import annotations

import os
from typing import Any

import click

from etx.cache.failures import saving_inputs
from etx.cache.session import CacheSession
from etx.cli import output, progress
from etx.errors import EtxError
from etx.job import export_arguments
from etx.job.plan import make_plan
from etx.program import debug_files
from etx.program.artifact import ExportResult


@click.command()
@export_arguments.options
def export(path: str, no_cache: bool, as_json: bool, **fields: Any) -> None:
    """Export MODEL to a verified program, with its manifest beside it.

    MODEL is demo:digits, file.py:factory, package.module:factory, model.pt2, or a plugin's scheme. A factory
    returns a module, or (module, example_inputs). Samples are a .npz, .npy, .safetensors or .pt file, or a
    folder of them. A plugin may read other kinds, such as images and text.
    """
    # Before torch is loaded. Threads that spin as they wait make fitting ten times as slow on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    request = export_arguments.to_request(**fields)
    target = ExportResult.destination(path, request.model, (request.calibration, request.evaluation))
    warnings: list[str] = []
    graphs: dict[str, bytes] = {}
    try:
        with progress.working(request.debug) as report, CacheSession(request, not no_cache, report) as cache:
            if (result := cache.before_loading()) is None:
                report("Loading the recipe")
                plan = make_plan(request)
                warnings = plan.context.warnings
                from etx.pipeline.run import run

                with saving_inputs(target.with_name(f"{target.name}.failed.npz")):
                    result = run(plan, report, graphs, cache.after_capture)
            warnings = [*cache.warnings(), *filter(None, [cache.keep(result)])]
            result.save(target)
    except EtxError:
        if graphs:
            click.echo(f"The graphs so far are in {debug_files.save(target, graphs)}", err=True)
        raise
    finally:
        for message in warnings:
            output.warn(message)
    if as_json:
        output.print_json(result.manifest | {"cached": cache.is_hit})
    else:
        output.print_summary(target, result.manifest, cached=cache.is_hit)
