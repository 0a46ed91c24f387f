"""``etx batch``."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import etx
from etx_plugin_workbench import display, flags, rows, workers
from etx_plugin_workbench.report import page

if TYPE_CHECKING:
    from etx_plugin_workbench.batch.config import Batch, Job


@click.command()
@click.argument("path", metavar="etx.toml", type=click.Path(path_type=Path), default="etx.toml")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="FOLDER", help="In place of the file's output."
)
@flags.jobs
@click.option(
    "--memory-limit", metavar="SIZE", help="For all local workers together. The default is most of what is free."
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--force", is_flag=True, help="Export everything again, without the cache.")
@click.option("--check", is_flag=True, help="Only check the file, and list its jobs.")
@flags.of_output
def batch(
    path: Path,
    output: Path | None,
    memory_limit: str | None,
    check: bool,
    report: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Export the models of a file with its recipes. Run again, it does only what is missing or changed."""
    from etx_plugin_workbench.batch import config

    memory = flags.size(memory_limit) if memory_limit else None
    if settings["scheduler"] and (memory or settings["jobs"]):
        raise etx.UsageError("--jobs and --memory-limit are for local workers.", "A cluster has its own settings.")
    path, output, report = (place and place.absolute() for place in (path, output, report))  # type: ignore[assignment]
    with contextlib.chdir(path.parent if path.is_file() else "."):  # Options may name files too.
        plan = config.read(path)
        plan = dataclasses.replace(plan, output=output or plan.output)
        for job in plan.jobs:
            program = etx.ExportResult.destination(plan.output / f"{job.name}.pte")
            flags.check_apart(report, program, Path(f"{program}.json"))
        if check:
            table = [_row(job, {"status": "planned"}) for job in plan.jobs]
        else:
            table = _run(plan, memory, with_charts=bool(report), **settings)
    counts = collections.Counter(row["action"] for row in table)
    code = min((row["exit_code"] for row in table if "exit_code" in row), default=0)
    display.warn_of(table)
    if as_json:
        totals = {action: counts[action] for action in ("exported", "unchanged", "failed")}
        display.print_json({"ok": not code, "output": str(plan.output), **totals, "jobs": table})
    else:
        display.print_table([line[1:] for line in display.of_exports(table)])
        click.echo(f"\n{plan.output}: {', '.join(f'{count} {action}' for action, count in counts.items())}")
    if report:
        page.write(report, "batch", path.name, table)
    if code:
        raise SystemExit(code)


def _row(job: Job, outcome: workers.Outcome, action: str = "planned") -> rows.Row:
    facts = {"model": job.model, "name": job.name, "action": "failed" if "exit_code" in outcome else action}
    return rows.named(job.recipe, outcome) | facts | {"path": None if "exit_code" in outcome else f"{job.name}.pte"}


def _run(
    plan: Batch, memory: int | None, with_charts: bool, jobs: int | None, scheduler: str | None, force: bool
) -> list[rows.Row]:
    from etx_plugin_workbench.batch import cluster, files
    from etx_plugin_workbench.batch.state import State

    state, done = State(plan), {}
    needed = {job.name: files.needed(job, plan.folder) for job in plan.jobs}
    keys = {job.name: state.key(job, needed[job.name]) for job in plan.jobs}
    for job in plan.jobs if not force else ():
        if (earlier := state.unchanged(job, keys[job.name])) and (not with_charts or "modules" in earlier):
            done[job.name] = _row(job, earlier, "unchanged")
    left = [job for job in plan.jobs if job.name not in done]
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="etx-")))
        tasks = []
        for index, job in enumerate(left):
            arguments = {"arguments": job.arguments + ["--no-cache"] * force, "path": str(scratch / f"{index}.pte")}
            tasks.append(
                workers.Task("export", arguments | {"with_modules": with_charts}, job.timeout, str(plan.folder))
            )
        if scheduler and left:
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # Dask's, that a task is large.
            client = stack.enter_context(cluster.connect(scheduler))
            outcomes = cluster.run_all(client, tasks, [needed[job.name] for job in left])
        else:
            outcomes = workers.run_all(tasks, jobs, memory)
        for index, outcome in stack.enter_context(contextlib.closing(outcomes)):  # type: ignore[type-var]
            job = left[index]
            if "exit_code" not in outcome:
                outcome = _saved(job, outcome, scratch / f"{index}.pte", state.path(job))
            done[job.name] = _row(job, outcome, "exported")
            if "exit_code" not in outcome:
                state.keep(job, keys[job.name], done[job.name], outcome["files_read"])
            display.say(f"[{len(done)}/{len(plan.jobs)}] {job.name}: {outcome['status']}")
    if with_charts:
        rows.add_latencies((done[job.name], state.path(job)) for job in plan.jobs)
    return [done[job.name] for job in plan.jobs]


def _saved(job: Job, outcome: workers.Outcome, source: Path, target: Path) -> workers.Outcome:
    """A job that fails leaves what was at its place."""
    try:
        if job.max_size is not None and outcome["bytes"] > job.max_size:
            raise etx.VerificationError(
                f"The program has {outcome['bytes']:,} bytes, and max_size is {job.max_size:,}.",
                "Use a smaller recipe.",
                code="over-budget",
            )
        etx.ExportResult.read(source).save(target)
    except etx.EtxError as error:
        return workers.failure(error)
    finally:
        source.unlink()
        shutil.rmtree(f"{source}.files", ignore_errors=True)
    return outcome
