"""``etx metrics``."""

from __future__ import annotations

import dataclasses

import click

from etx.cli import output
from etx_builtins.metrics.resolve import all_metrics


@click.command()
@output.json_flag
def metrics(as_json: bool) -> None:
    """List the metrics that --metric takes."""
    listed = [dataclasses.asdict(metric.spec) | {"name": metric.name} for metric in all_metrics()]
    output.mention_broken_plugins()
    if as_json:
        output.print_json(listed)
    else:
        output.print_rows([(item["name"], item["summary"]) for item in listed])
