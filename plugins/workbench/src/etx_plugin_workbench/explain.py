"""``etx explain``."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

import etx
from etx_plugin_workbench import display, flags, rows, workers
from etx_plugin_workbench.reduction import reproducer
from etx_plugin_workbench.report import page

_MOST_SHOWN = 15


@click.command()
@click.option("-r", "--recipe", required=True, metavar="RECIPE", help="A name from `etx recipes`.")
@flags.of_export
@flags.max_kl
@click.option(
    "-o", "--reproducer", "place", type=click.Path(), metavar="FILE.pt2", help="Where to save a failing subgraph."
)
@flags.timeout
@flags.of_output
def explain(
    model: str, recipe: str, place: str | None, timeout: float, report: Path | None, as_json: bool, **given: Any
) -> None:
    """Show which modules of MODEL lose accuracy, which operators fall back, and what makes an export fail."""
    arguments = flags.arguments(model, recipe, given)
    etx.Draft(arguments)
    destination = reproducer.destination(place, model)
    flags.check_apart(report, destination)
    with tempfile.TemporaryDirectory(prefix="etx-") as folder:
        path = Path(folder, "program.pte")
        tasks = [
            workers.Task("export", {"arguments": arguments, "path": str(path)}, timeout),
            workers.Task("rank", {"arguments": arguments}, timeout),
        ]
        started = time.monotonic()
        exported, ranked = map(dict(workers.run_all(tasks, title="Exporting and ranking")).__getitem__, range(2))
        if exported.get("exit_code") in (2, 4):
            kind = etx.UsageError if exported["exit_code"] == 2 else etx.UnavailableError
            raise kind(exported["reason"], exported["remedy"], code=exported["code"])
        row: rows.Row = rows.named(recipe, exported) | {
            "modules": ranked.get("modules", []),
            "reproducer": None,
            "workaround": None,
        }
        row.setdefault("fallback", [])
        if report:
            rows.add_latencies([(row, path)])
    if "exit_code" in ranked and rows.has_program(row):
        row["warnings"].append(f"The modules could not be ranked. {ranked['reason']}")
    if "exit_code" in exported and exported["code"] != "quantization-loss":
        display.say("The export fails. Looking for the smallest part that does")
        # No part should take much longer than the whole did.
        patience = min(timeout, 60 + 3 * (time.monotonic() - started))
        details = {"arguments": arguments, "fault": exported, "path": str(destination), "timeout": patience}
        reduced = workers.run_one(workers.Task("reduce", details))
        row |= {key: reduced.get(key) for key in ("reproducer", "workaround")}
        if "exit_code" in reduced and reduced["code"] != exported["code"]:
            row["warnings"] = [f"The failure could not be narrowed down. {reduced['reason']}"]
    display.warn_of([row])
    if as_json:
        display.print_json(row)
    else:
        _print(row)
    if report:
        page.write(report, "explain", model, [row], _findings(row))


def _findings(row: Mapping[str, Any]) -> list[str]:
    if rows.has_program(row):
        return []
    lines = [row["reason"]]
    if found := row["reproducer"]:
        lines += [f"The smallest part that fails is {', '.join(found['operators'])}, in {', '.join(found['modules'])}."]
        lines += [f"It is saved as {found['path']}: {found['command']}"]
    return [*lines, f"The export works with: {row['workaround']}" if row["workaround"] else row["remedy"]]


def _print(row: Mapping[str, Any]) -> None:
    if rows.has_program(row):
        display.print_table([line[1:] for line in display.of_exports([row])])
    else:
        click.echo("\n".join(_findings(row)))
    if modules := row["modules"]:
        click.echo("\nWhat quantizing each module costs")
        display.print_table(display.of_modules(modules[:_MOST_SHOWN]))
        click.echo(
            f"and {len(modules) - _MOST_SHOWN} more, which --json lists\n" * (len(modules) > _MOST_SHOWN), nl=False
        )
        click.echo("--keep-float MODULE leaves one unquantized, and `etx tune` chooses them for a budget.")
    if row["fallback"]:
        click.echo("\nLeft to the CPU's own kernels")
        display.print_table(display.of_fallback(row["fallback"]))
    elif rows.has_program(row):
        click.echo("\nThe backend took every operator.")
