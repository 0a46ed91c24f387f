"""Print the results of commands."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from etx.program import summary
from etx.registry.discovery import all_plugins

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON value.")


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def print_rows(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Print aligned columns. They are never cut or wrapped, so that names can be copied and searched for."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))] if rows else []
    for row in rows:
        click.echo(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def warn(message: str) -> None:
    click.echo(f"warning: {message}", err=True)


def print_summary(path: Path, manifest: Mapping[str, Any], cached: bool = False) -> None:
    click.echo(f"{path}: {summary.headline(manifest)}{', from the cache' if cached else ''}")
    print_rows(summary.rows(manifest, path.name), indent="  ")


def mention_broken_plugins() -> None:
    for plugin in all_plugins():
        if plugin.problem:
            warn(f"The plugin {plugin.name} was set aside: {plugin.problem}")
