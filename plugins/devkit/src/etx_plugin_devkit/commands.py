"""This module defines the commands ``etx new-plugin`` and ``etx conformance``."""

from __future__ import annotations

import json
import shlex
import sys
from pathlib import Path

import click

import etx
from etx_plugin_devkit import scaffold
from etx_plugin_devkit.conformance.report import Report
from etx_plugin_devkit.conformance.run import check_conformance
from etx_plugin_devkit.suite.run import SuiteReport, run_suite


@click.command("new-plugin")
@click.argument("name")
@click.option("--dir", "parent", default=".", type=click.Path(path_type=Path), help="Where to put etx-plugin-NAME.")
@click.option(
    "--runtime",
    type=click.Choice(scaffold.RUNTIMES),
    default="python",
    show_default=True,
    help="What runs the backend's partitions: a simulator in Python, or a C++ delegate in ExecuTorch's runtime.",
)
def new_plugin(name: str, parent: Path, runtime: str) -> None:
    """Write a complete backend plugin, to change into your own."""
    folder = scaffold.write(name, parent, runtime)
    click.echo(f"Wrote {folder}. Next:")
    click.echo(f"  pip install -e {shlex.quote(str(folder if folder.is_absolute() else f'./{folder}'))}")
    click.echo(f"  etx export demo:digits -r {name}/int8 -o digits.pte\n  etx conformance {name} --quick")


@click.command()
@click.argument("plugin")
@click.option("-r", "--recipe", "recipes", multiple=True, metavar="RECIPE", help="Only this recipe.")
@click.option("--case", "cases", multiple=True, metavar="GLOB", help="Only the cases with such a name.")
@click.option("--quick", is_flag=True, help="Run most cases, each on one recipe.")
@click.option("--suite", type=click.Choice(["etx", "executorch"]), default="etx", help="Whose cases to run.")
@click.option("--against", metavar="FLOW", help="With ExecuTorch's suite: fail only on what this flow of its passes.")
@click.option("--timeout", type=click.FloatRange(1), default=120.0, help="Seconds after which a case has hung.")
@click.option("--markdown", is_flag=True, help="Print the result as Markdown.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON value.")
@click.pass_context
def conformance(
    context: click.Context,
    plugin: str,
    recipes: tuple[str, ...],
    cases: tuple[str, ...],
    quick: bool,
    suite: str,
    against: str | None,
    timeout: float,
    markdown: bool,
    as_json: bool,
) -> None:
    """Check a plugin against the contract, and print which operators it supports.

    The exit code is 3 if the contract is broken, or a case is wrong or crashed.
    """
    if markdown and as_json:
        raise etx.UsageError("--markdown and --json were both given.", "Choose one.")
    if (against and suite != "executorch") or (quick and suite != "etx"):
        raise etx.UsageError(f"{'--quick' if quick else '--against'} does not apply to the {suite} suite.", "Drop it.")
    report: Report | SuiteReport
    if suite == "executorch":
        report = run_suite(plugin, recipes, cases, against, timeout)
    else:
        report = check_conformance(plugin, recipes, cases=cases, quick=quick, timeout=timeout, progress=_progress)
    click.echo(json.dumps(report.to_json(), indent=2) if as_json else report.to_text(markdown))
    if not report.passed:
        context.exit(etx.VerificationError.exit_code)


def _progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        click.echo(f"\r{done} of {total}" if done < total else "\r\033[K", nl=False, err=True)
    elif done % 25 == 0:
        click.echo(f"{done} of {total}...", err=True)
