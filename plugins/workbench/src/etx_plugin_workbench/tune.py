"""``etx tune``."""

from __future__ import annotations

import json
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import etx
from etx_plugin_workbench import display, flags, rows, workers
from etx_plugin_workbench.report import page
from etx_plugin_workbench.tuning.budget import Budget
from etx_plugin_workbench.tuning.trials import Trials, backend

_VARIED_RECIPES = 2


@click.command()
@flags.patterns
@click.option("-o", "--output", "place", required=True, type=click.Path(), metavar="OUT.pte")
@click.option("--min-sqnr", type=float, metavar="DB", help="The lowest signal-to-noise ratio.")
@click.option("--min-agreement", type=click.FloatRange(0, 1), metavar="SHARE", help="The lowest top-1 agreement.")
@flags.max_kl
@click.option("--max-size", metavar="SIZE", help="The largest program, as in 500kB or 24MB.")
@click.option("--goal", type=click.Choice(["speed", "size"]), default="speed", show_default=True)
@click.option("--time-limit", default="2h", metavar="TIME", help="How long to search, as in 90s or 10m.")
@flags.of_export
@flags.jobs
@flags.of_output
def tune(
    model: str,
    patterns: list[str],
    place: str,
    min_sqnr: float | None,
    min_agreement: float | None,
    max_kl: float | None,
    max_size: str | None,
    goal: str,
    time_limit: str,
    jobs: int | None,
    report: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Find the fastest, or the smallest, program for MODEL that meets a budget.

    It searches the recipes, their options and each module's precision, and proves the result on held-out samples.
    """
    most_bytes, seconds = flags.size(max_size) if max_size else None, flags.seconds(time_limit)
    flags.for_each(model, patterns, given)
    max_drop, given = _metric_budgets(given)
    budget = Budget(min_sqnr, min_agreement, most_bytes, goal, max_kl, max_drop)
    exports = flags.for_each(model, patterns, given)
    path = etx.ExportResult.destination(place, model, (given["calibrate"], given["eval"]))
    _check(path, report, budget)
    # So that the printed line gives these bytes, a worker has the threads of a plain export, whose sums then round
    # alike, and has imported no other backend.
    pool = workers.Pool(jobs, one_thread=False, reuse=len(set(map(backend, exports.values()))) == 1)
    with tempfile.TemporaryDirectory(prefix="etx-") as folder, pool:
        trials = Trials(Path(folder), budget, pool, seconds)
        trials.run(exports)
        rows.raise_if_nothing_ran(trials.table)
        _refuse_chance(trials.table, max_drop)
        leaders = [
            row["recipe"] for row in (*budget.ranked(trials.table)[:_VARIED_RECIPES], *trials.dropped_for_size())
        ]
        trials.run({name: varied for recipe in leaders for name, varied in _variants(recipe, exports[recipe])})
        table, ranked = trials.table, budget.ranked(trials.table)
        meets = bool(ranked) and not budget.misses(ranked[0])
        if meets:
            ranked[0]["best"] = True
            result = etx.ExportResult.read(trials.path_of(ranked[0]))
            result.save(path)
    line = _line(ranked[0], path) if ranked else None
    if report:
        if ranked and not ranked[0]["modules"]:
            task = workers.Task("rank", {"arguments": ranked[0]["arguments"]}, seconds)
            ranked[0]["modules"] = workers.run_one(task).get("modules")
        page.write(report, "tune", model, table, [line] if line and meets else [])
    display.warn_of(ranked[:1])
    for name in max_drop if meets else ():
        _warn_if_unsure(name, ranked[0]["metrics"][name], max_drop[name])
    display.print_table(display.of_exports(table), err=as_json or not meets)
    if not meets:
        error = _refusal(table, ranked, line)
        if as_json:
            failure = {"code": error.code, "cause": error.cause, "remedy": error.remedy}
            nearest = ranked[0] if ranked else None
            display.print_json({"error": failure, "nearest": nearest, "command": line, "candidates": table})
        raise error
    if goal == "speed" and len({rows.clock(row) for row in ranked if not budget.misses(row)}) > 1:
        display.say("warning: Latency and cycles cannot be ranked together, so the first pattern's kind was chosen.")
    click.echo(f"\n{path} is {ranked[0]['name']}. This gives the same bytes:\n{line}", err=as_json)
    if as_json:
        display.print_json(result.manifest | {"command": line, "candidates": table})


def _check(path: Path, report: Path | None, budget: Budget) -> None:
    flags.check_apart(report, path, Path(f"{path}.json"))
    if budget.min_sqnr is not None and not abs(budget.min_sqnr) < float("inf"):
        raise etx.UsageError(f"The lowest SQNR is {budget.min_sqnr}.", "Give a number of decibels, such as 25.")
    if budget.max_kl is not None and not 0 < budget.max_kl < float("inf"):
        raise etx.UsageError(f"The largest KL divergence is {budget.max_kl}.", "Give nats a token, such as 0.1.")


def _metric_budgets(given: dict[str, Any]) -> tuple[dict[str, float], dict[str, Any]]:
    """Checked ``--max-drop`` flags by each metric's name, and the flags that only measure those metrics.

    An export that enforced them would give no program to show as the nearest.
    """
    metrics, budgets = list(given["metrics"]), {}
    for text in given["max_drop"]:
        name, _, amount = (part.strip() for part in text.rpartition("="))
        functions = [item.strip().rpartition(":")[2] for item in metrics if ":" in item]
        metrics += [] if name in (*metrics, *functions) else [name]
        is_built_in = name not in functions and not set(name) & set(":/")
        budgets[name.lower() if is_built_in else name.rpartition(":")[2]] = float(amount)
    return budgets, given | {"metrics": metrics, "max_drop": ()}


def _refuse_chance(table: Sequence[rows.Row], max_drop: Mapping[str, float]) -> None:
    for name in max_drop:
        if any((row.get("metrics") or {}).get(name, {}).get("at_chance") for row in table):
            raise etx.UsageError(
                f"The budget of {name} would hold for a wrong program too: the float model is at chance, "
                "or all the samples are of one class.",
                f"Check the labels. `etx export` with --max-drop {name}={max_drop[name]:g} says more.",
                code="at-chance",
            )


def _warn_if_unsure(name: str, figures: dict[str, Any], most: float) -> None:
    if not figures["enough_samples"] or (figures["drop_interval"] or [0])[-1] > most:
        display.say(
            f"warning: There are too few held-out samples ({figures['samples']}) to tell whether {name} keeps its "
            f"budget of {most:g} on others. Give more with --eval and --max-samples."
        )


def _variants(recipe: str, arguments: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each option that says which values are worth a try, changed alone, unless the user has set it."""
    spec = flags.spec_of(recipe)
    for name, field in spec.options.model_fields.items() if spec else ():
        extra: Any = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
        for value in extra.get("search", ()) if name not in map(flags.option_name, arguments) else ():
            if value != field.default:
                text = f"{name}={value if isinstance(value, str) else json.dumps(value)}"
                yield f"{recipe} {text}", [*arguments, "-O", text]


def _line(row: rows.Row, path: Path) -> str:
    return shlex.join(["etx", "export", *(part for part in row["arguments"] if part != "--no-cache"), "-o", str(path)])


def _refusal(table: Sequence[rows.Row], ranked: Sequence[rows.Row], line: str | None) -> etx.EtxError:
    if ranked:
        nearest = ranked[0]
        figures = ", ".join(
            f"{name} {show(nearest[key])}"
            for key, (name, show) in list(display.COLUMNS.items())[:4]
            if nearest.get(key)
        )
        return etx.VerificationError(
            f"Nothing meets the budget. The nearest is {nearest['name']}, with {figures}:\n{line}",
            "Loosen the budget, or add recipes. Nothing was written.",
            code="over-budget",
        )
    kinds = {3: etx.VerificationError, 4: etx.UnavailableError}
    code = 3 if any(row["exit_code"] == 3 for row in table) else min(row["exit_code"] for row in table)
    return kinds.get(code, etx.ExportError)("No recipe gave a program.", "The table has each one's reason.")
