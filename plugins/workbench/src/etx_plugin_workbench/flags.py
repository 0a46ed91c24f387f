"""The flags that the commands share. Most are those of ``etx export``, and are handed on to it as they came."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import etx
from etx_plugin_workbench.report import page

# By the name of the parameter: the flag, how its value is shown, whether it repeats, and its help.
FORWARDED = {
    "options": ("-O", "KEY=VALUE", True, "An option, for each recipe that has it."),
    "cpu_recipe": ("--cpu-recipe", "RECIPE", False, "A second recipe, for what the first leaves on the CPU."),
    "model_options": ("-M", "KEY=VALUE", True, "An option of the scheme."),
    "input": ("--input", "[NAME=]1x3x224x224[:int64]", True, "The shape of an input."),
    "calibrate": ("--calibrate", "PATH", False, "Samples for static quantization, or the word example."),
    "eval": ("--eval", "PATH", False, "Samples to measure accuracy on."),
    "max_samples": ("--max-samples", "N", False, "The most samples to read."),
    "dynamic": ("--dynamic", "NAME:AXIS=MIN..MAX", True, "An axis whose size varies."),
    "plugins": ("--plugin", "NAME", True, "Have this plugin take part too."),
    "passes": ("--pass", "PASS", True, "Also run this pass."),
    "skip_passes": ("--skip-pass", "PASS", True, "Leave out this pass, in each recipe that has it."),
    "keep_float": ("--keep-float", "GLOB", True, "Leave these modules unquantized."),
    "keep_on_cpu": ("--keep-on-cpu", "GLOB", True, "Leave these modules undelegated."),
    "metrics": ("--metric", "NAME", True, "From `etx metrics`, or FILE.py:FUNCTION. It repeats."),
    "max_drop": ("--max-drop", "NAME=AMOUNT", True, "Fail if this metric gets worse by more."),
}
_LONG = {"-O": ["--option"], "-M": ["--model-option"]}

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def of_export(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--no-cache", is_flag=True, help="Neither read nor write the cache.")(command)
    for name, (flag, metavar, repeats, text) in reversed(FORWARDED.items()):
        command = click.option(flag, *_LONG.get(flag, ()), name, metavar=metavar, multiple=repeats, help=text)(command)
    return click.argument("model")(command)


def of_output(command: Callable[..., None]) -> Callable[..., None]:
    report = click.option(
        "--report",
        type=click.Path(),
        metavar="FILE.html",
        callback=lambda _context, _flag, path: None if path is None else page.KIND.destination(path),
        help="Also write a page with charts.",
    )
    return report(click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON value.")(command))


patterns: Decorator = click.option(
    "-r", "--recipe", "patterns", required=True, multiple=True, metavar="PATTERN", help="A name or a glob. It repeats."
)
max_kl: Decorator = click.option(
    "--max-kl", type=float, metavar="NATS", help="For generation: the largest KL divergence a token."
)
jobs: Decorator = click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Exports to run at once.")
timeout: Decorator = click.option(
    "--timeout", default="1h", metavar="TIME", callback=lambda _c, _f, text: seconds(text), help="For one export: 1h."
)


def check_apart(report: Path | None, *others: Path) -> None:
    """Refuse a report in the place of another file that the command will write."""
    if report and report.resolve() in (other.resolve() for other in others):
        raise etx.UsageError(
            f"This command writes another file to {report}.", "Give the report a name of its own.", code="cannot-write"
        )


def seconds(text: Any) -> float:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(s|m|min|h)?", str(text).strip())
    if not found or not float(found[1]):
        raise etx.UsageError(f"{text} is not a length of time.", "Write seconds, or as in 90s, 10m or 2h.")
    return float(found[1]) * {"m": 60, "h": 3600}.get((found[2] or "s")[0], 1)


def size(text: Any) -> int:
    if not (count := etx.parse_size(text)):
        raise etx.UsageError(f"{text} is not a size that anything fits in.", "Give one above 0, as in 500kB.")
    return count


def spec_of(recipe: str) -> etx.RecipeSpec | None:
    return next((spec for spec in etx.list_recipes() if recipe in (spec.name, *spec.aliases)), None)


def matching(globs: Sequence[str]) -> list[str]:
    """A plain name is kept as it is: if its plugin is missing, that is the export's to say."""
    known, found = [spec.name for spec in etx.list_recipes()], []
    for glob in globs:
        spec = spec_of(glob)
        found += (names := [spec.name if spec else glob] if not set(glob) & set("*?[") else fnmatch.filter(known, glob))
        if not names:
            raise etx.UsageError(
                f"{glob} matches no recipe.", "`etx recipes` lists what is installed.", code="unknown-recipe"
            )
    return list(dict.fromkeys(found))


def arguments(model: str, recipe: str, given: Mapping[str, Any]) -> list[str]:
    """For ``etx export``."""
    found = [model, "-r", recipe]
    for name, (flag, _, repeats, _) in FORWARDED.items():
        values = given.get(name) or () if repeats else [given.get(name)]
        found += [str(part) for value in values if value is not None for part in (flag, value)]
    found += [f"--max-kl={given['max_kl']}"] if given.get("max_kl") is not None else []
    return found + ["--no-cache"] * bool(given.get("no_cache"))


def option_name(text: str) -> str:
    return text.partition("=")[0].strip().replace("-", "_")


def for_each(model: str, globs: Sequence[str], given: Mapping[str, Any]) -> dict[str, list[str]]:
    """Each recipe's checked arguments, without the options and skipped passes that only others have."""
    specs = {name: spec_of(name) for name in matching(globs)}
    takes = {name: {*spec.options.model_fields, *spec.passes} if spec else set[str]() for name, spec in specs.items()}
    taken = set[str]().union(*takes.values())
    found = {}
    for name, own in takes.items():
        others = taken - own
        mine = {
            "options": [text for text in given["options"] if option_name(text) not in others],
            "skip_passes": [text for text in given["skip_passes"] if text not in others],
        }
        found[name] = arguments(model, name, {**given, **mine})
        try:
            etx.Draft(found[name])
        except etx.UnavailableError:
            continue
    return found
