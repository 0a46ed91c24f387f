"""``etx recipes``, ``etx passes``, ``etx runners`` and ``etx plugins``."""

from __future__ import annotations

from typing import Any

import click

from etx.cli import output
from etx.registry import catalog
from etx.registry.discovery import all_plugins, built_in_plugins
from etx.registry.runners import RunnerEntry, all_runners, find_runner
from etx.spec.options import describe_options


@click.command()
@click.argument("name", required=False)
@output.json_flag
def recipes(name: str | None, as_json: bool) -> None:
    """List the installed recipes, or show the options and passes of one."""
    listed = [_describe_recipe(entry) for entry in ([catalog.find_recipe(name)] if name else catalog.all_recipes())]
    if not name:
        output.mention_broken_plugins()
    if as_json:
        output.print_json(listed)
    elif name:
        _print_recipe(listed[0])
    elif listed:
        output.print_rows(
            [(item["name"], item["summary"] + ("" if item["available"] else " (unavailable)")) for item in listed]
        )
    else:
        click.echo("No recipes are installed. Install a backend's plugin from its folder or its wheel.", err=True)


@click.command()
@click.argument("name", required=False)
@output.json_flag
def runners(name: str | None, as_json: bool) -> None:
    """List the runners that --runner takes, with what a missing one needs, or show the options of one."""
    listed = [_describe_entry(entry) for entry in ([find_runner(name)] if name else all_runners())]
    if not name:
        output.mention_broken_plugins()
    if as_json:
        output.print_json(listed)
    elif name:
        click.echo(f"{listed[0]['name']}: {listed[0]['summary']}")
        output.print_rows([("unavailable", need) for need in _missing_requirements(listed[0])], indent="  ")
        _print_options(listed[0], "-R")
    else:
        rows = []
        for item in listed:
            rows.append((item["name"], item["summary"] + ("" if item["available"] else " (unavailable)")))
            rows += [("", f"  {need}") for need in _missing_requirements(item)]
        output.print_rows(rows)


def _describe_recipe(entry: catalog.RecipeEntry) -> dict[str, Any]:
    return _describe_entry(entry) | {"passes": list(entry.spec.passes), "aliases": list(entry.spec.aliases)}


def _missing_requirements(item: dict[str, Any]) -> list[str]:
    return [f"{check['name']}: {check['detail']} {check['remedy']}" for check in item["missing"]]


def _describe_entry(entry: catalog.RecipeEntry | RunnerEntry) -> dict[str, Any]:
    missing = [check for check in entry.checks() if not check.ok]
    return {
        "name": entry.name,
        "summary": entry.spec.summary,
        "available": not missing,
        "missing": [{"name": check.name, "detail": check.detail, "remedy": check.remedy} for check in missing],
        "options": describe_options(entry.spec.options),
        "distribution": entry.plugin.distribution,
    }


def _print_recipe(item: dict[str, Any]) -> None:
    click.echo(f"{item['name']}: {item['summary']}")
    rows = [("passes", ", ".join(item["passes"]) or "none"), ("aliases", ", ".join(item["aliases"]) or "none")]
    output.print_rows([*rows, *(("unavailable", need) for need in _missing_requirements(item))], indent="  ")
    _print_options(item, "-O")


def _print_options(item: dict[str, Any], flag: str) -> None:
    click.echo(f"Options ({flag} key=value)" if item["options"] else "It takes no options.")
    for option in item["options"]:
        default = "required" if option["required"] else f"default {option['default']}"
        click.echo(f"  {option['name']} ({option['type']}; {default})\n      {option['description']}".rstrip())


@click.command()
@output.json_flag
def passes(as_json: bool) -> None:
    """List the installed passes."""
    listed = [
        {
            "name": entry.name,
            "stage": entry.spec.stage,
            "summary": entry.spec.summary,
            "before": list(entry.spec.before),
            "after": list(entry.spec.after),
        }
        for entry in catalog.all_passes()
    ]
    output.mention_broken_plugins()
    if as_json:
        output.print_json(listed)
    else:
        output.print_rows([(str(item["name"]), str(item["stage"]), str(item["summary"])) for item in listed])


@click.command()
@output.json_flag
def plugins(as_json: bool) -> None:
    """List the installed plugins, and why any was set aside."""
    listed: list[dict[str, Any]] = [
        {
            "name": plugin.name,
            "distribution": plugin.distribution,
            "version": plugin.version,
            "status": "set aside" if plugin.problem else "ok",
            "reason": plugin.problem,
            "built_in": plugin.is_built_in,
            "recipes": [f"{plugin.name}/{name}" for name in plugin.recipes],
            "passes": [f"{plugin.name}/{name}" for name in plugin.passes],
            "metrics": [name if plugin.is_built_in else f"{plugin.name}/{name}" for name in plugin.metrics],
            "runners": [f"{plugin.name}/{name}" for name in plugin.runners],
            "schemes": list(plugin.schemes),
            "commands": list(plugin.commands),
        }
        for plugin in (*all_plugins(), *built_in_plugins())
    ]
    if as_json:
        output.print_json(listed)
        return
    rows = []
    for item in listed:
        offers = ", ".join(
            f"{key}: {len(item[key])}"
            for key in ("recipes", "passes", "metrics", "runners", "schemes", "commands")
            if item[key]
        )
        status = "built in" if item["built_in"] else item["status"]
        rows.append((item["name"], f"{item['distribution']} {item['version']}", status, item["reason"] or offers))
    output.print_rows(rows)
