"""``etx tune``."""

from __future__ import annotations

import dataclasses
import json
import shlex
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

import etx
from etx_plugin_workbench import display, flags, rows, workers
from etx_plugin_workbench.report import page
from etx_plugin_workbench.search import Budget

# Of a time limit, this share is for searching, and the rest for timing what was found.
_SEARCH_SHARE = 0.85
_VARIED_RECIPES = 2
# Latencies that are this near are equal, and size decides.
_NOISE = 1.02


@click.command()
@flags.patterns
@click.option("-o", "--output", "path", required=True, type=click.Path(path_type=Path), metavar="OUT.pte")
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
    path: Path,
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
    budget = Budget(min_sqnr, min_agreement, flags.size(max_size) if max_size else None, goal, max_kl)
    exports = flags.for_each(model, patterns, given)
    _check(path, model, given, budget)
    with tempfile.TemporaryDirectory(prefix="etx-") as folder:
        trials = _Trials(Path(folder), budget, jobs, flags.seconds(time_limit))
        trials.run(exports)
        rows.raise_if_nothing_ran(trials.table)
        leaders = [row["recipe"] for row in _ranked(trials.table, budget)[:_VARIED_RECIPES]]
        trials.run({name: varied for recipe in leaders for name, varied in _variants(recipe, exports[recipe])})
        table, ranked = trials.table, _ranked(trials.table, budget)
        meets = bool(ranked) and not budget.misses(ranked[0])
        if meets:
            ranked[0]["best"] = True
            result = etx.ExportResult.read(trials.paths[ranked[0]["name"]])
            result.save(path)
    line = _line(ranked[0], path) if ranked else None
    if report:
        if ranked and not ranked[0]["modules"]:
            task = workers.Task("rank", {"arguments": exports[ranked[0]["recipe"]]}, flags.seconds(time_limit))
            ranked[0]["modules"] = workers.run_one(task).get("modules")
        page.write(report, "tune", model, table, [line] if line and meets else [])
    display.warn_of(ranked[:1])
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


def _check(path: Path, model: str, given: dict[str, Any], budget: Budget) -> None:
    flags.writable(path)
    if budget.min_sqnr is not None and not abs(budget.min_sqnr) < float("inf"):
        raise etx.UsageError(f"The lowest SQNR is {budget.min_sqnr}.", "Give a number of decibels, such as 25.")
    if budget.max_kl is not None and not 0 < budget.max_kl < float("inf"):
        raise etx.UsageError(f"The largest KL divergence is {budget.max_kl}.", "Give nats a token, such as 0.1.")
    sources = filter(None, (model, model.rpartition(":")[0], given["calibrate"], given["eval"]))
    if path.resolve() in {Path(source).resolve() for source in sources}:
        raise etx.UsageError(
            f"{path} is an input of this search.", "Write the program to another file.", code="cannot-write"
        )


class _Trials:
    """Searches run side by side, and then what they found is timed alone."""

    def __init__(self, folder: Path, budget: Budget, jobs: int | None, seconds: float) -> None:
        self._folder, self._budget, self._jobs = folder, budget, jobs
        self._deadline = time.monotonic() + seconds * _SEARCH_SHARE
        self.table: list[rows.Row] = []
        self.paths: dict[str, Path] = {}

    def run(self, exports: dict[str, list[str]]) -> None:
        paths = {name: self._folder / f"{len(self.paths) + index}.pte" for index, name in enumerate(exports)}
        budget, names = dataclasses.asdict(self._budget), list(exports)
        tasks = [
            workers.Task("tune", {"arguments": exports[n], "path": str(paths[n]), "budget": budget}) for n in names
        ]
        outcomes = dict.fromkeys(
            names, workers.failure(etx.VerificationError("The time limit came first.", "Raise it.", code="timeout"))
        )
        # With the threads of a plain export, whose sums then round alike, so that the printed line gives these bytes.
        for index, outcome in workers.run_all(
            tasks, self._jobs, None, False, lambda: time.monotonic() >= self._deadline
        ):
            outcomes[names[index]] = outcome
            display.say(f"Searched {names[index]}")
        for name, outcome in outcomes.items():
            count = len(outcome.get("promoted", ()))
            how = "in float" if "--keep-float" in outcome.get("arguments", ())[len(exports[name]) :] else "promoted"
            label = f"{name}, {count} module{'s' * (count > 1)} {how}" if count else name
            row = rows.named(exports[name][2], outcome) | {"name": label}
            if rows.has_program(row) and (misses := self._budget.misses(row)):
                row |= {"status": "missed", "reason": ", ".join(misses)}
            self.paths[label] = paths[name]
            self.table.append(row)
        if self._budget.goal == "speed" and names:
            fitting = [row for row in self.table[-len(names) :] if row["status"] != "missed"]
            rows.add_latencies((row, self.paths[row["name"]]) for row in fitting)


def _ranked(table: Sequence[rows.Row], budget: Budget) -> list[rows.Row]:
    """Those that meet the budget, the best first; then the others, the nearest first."""
    programs = [row for row in table if rows.has_program(row)]
    fitting = [row for row in programs if not budget.misses(row)]
    clocks = list(dict.fromkeys(map(rows.clock, fitting)))
    quickest = min((row["latency_ms"] for row in fitting if row["latency_ms"]), default=0)

    def cost(row: rows.Row) -> tuple[float, ...]:
        if budget.goal == "size":
            return row["bytes"], rows.error(row)
        if (clock := rows.clock(row)) == "latency_ms":
            return clocks.index(clock), max(row[clock], quickest * _NOISE), row["bytes"]
        # No estimate counts the work that an NPU leaves to the CPU, where it is slower by far.
        return clocks.index(clock), row["float_share"], row["cycles"] or 0, row["bytes"]

    missing = [row for row in programs if budget.misses(row)]
    return [*sorted(fitting, key=cost), *sorted(missing, key=lambda row: sum(budget.misses(row).values()))]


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
