"""``etx compare``."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import click

from etx_plugin_workbench import display, flags, rows, workers
from etx_plugin_workbench.report import page


@click.command()
@flags.patterns
@flags.of_export
@flags.max_kl
@flags.jobs
@flags.timeout
@flags.of_output
def compare(
    model: str, patterns: list[str], jobs: int | None, timeout: float, report: Path | None, as_json: bool, **given: Any
) -> None:
    """Export MODEL with several recipes, and show their size, accuracy and speed in one table."""
    exports = flags.for_each(model, patterns, given)
    names = list(exports)
    with tempfile.TemporaryDirectory(prefix="etx-") as folder:
        paths = [Path(folder, f"{index}.pte") for index in range(len(names))]
        tasks = [
            workers.Task(
                "export", {"arguments": exports[name], "path": str(path), "with_modules": bool(report)}, timeout
            )
            for name, path in zip(names, paths, strict=True)
        ]
        ended = {}
        for index, outcome in workers.run_all(tasks, jobs, title="Exporting"):
            ended[index] = rows.named(names[index], outcome)
            display.say(f"[{len(ended)}/{len(names)}] {names[index]}: {outcome['status']}")
        table = [ended[index] for index in range(len(names))]
        rows.raise_if_nothing_ran(table)
        rows.add_latencies(zip(table, paths, strict=True))
    rows.mark_best(table)
    display.warn_of(table)
    if as_json:
        display.print_json(table)
    else:
        display.print_table(display.of_exports(table))
        click.echo("\n* No other is better in size, accuracy and speed at once. Latency and cycles are ranked apart.")
    if report:
        page.write(report, "compare", model, table)
    if not any(map(rows.has_program, table)):
        raise SystemExit(min(row["exit_code"] for row in table))
