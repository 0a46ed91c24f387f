"""``etx inspect``."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from etx.cli import output
from etx.errors import describe
from etx.program import manifest as manifests
from etx.program.artifact import ExportResult


@click.command()
@click.argument("path", metavar="OUT.pte", type=click.Path(path_type=Path))
@output.json_flag
def inspect(path: Path, as_json: bool) -> None:
    """Check a program and its side files against its manifest, and show what the manifest says."""
    manifest = ExportResult.read(path).manifest
    if as_json:
        output.print_json(manifest)
        return
    try:
        with contextlib.redirect_stdout(io.StringIO()) as text:
            _print(path, manifest)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # The schema does not check the keys that plugins and later releases add, and some of those are printed.
        raise manifests.invalid(str(manifests.path_for(path)), describe(error)) from error
    click.echo(text.getvalue(), nl=False)


def _print(path: Path, manifest: Mapping[str, Any]) -> None:
    output.print_summary(path, manifest)
    for name, method in manifest["methods"].items():
        click.echo(f"\nMethod {name}")
        rows = [
            (key[:-1], item["name"], _describe_tensor(item)) for key in ("inputs", "outputs") for item in method[key]
        ]
        output.print_rows(rows, indent="  ")
    if constants := manifest.get("constant_methods"):
        click.echo("\nConstant methods")
        output.print_rows([(name, str(value)) for name, value in constants.items()], indent="  ")
    if fallback := manifest["delegation"]["fallback"]:
        click.echo("\nOn the CPU")
        rows = [
            (f"{item['count']} x {item['op']}", _describe_modules(item["modules"]), item["reason"]) for item in fallback
        ]
        output.print_rows(rows, indent="  ")
    if notes := manifest.get("pass_notes"):
        click.echo("\nLeft alone by a pass")
        output.print_rows([(name, reason) for name, reasons in notes.items() for reason in reasons], indent="  ")
    click.echo()
    results = manifest.get("pass_results") or {}
    details = {
        **({"cpu recipe": [manifest["cpu_recipe"]]} if manifest.get("cpu_recipe") else {}),
        "options": [f"{key}={value}" for key, value in manifest["options"].items()],
        "passes": [f"{name} ({results[name]})" if name in results else name for name in manifest["passes"]],
        **{key.replace("_", " "): manifest[key] for key in ("keep_float", "keep_on_cpu") if key in manifest},
        "backends": manifest["backends"],
        "kernels": manifest["operators"],
        "versions": [f"{name} {version}" for name, version in manifest["versions"].items()],
    }
    output.print_rows([(key, ", ".join(items) or "none") for key, items in details.items()])
    for message in manifest["warnings"]:
        click.echo(f"warning: {message}")


def _describe_tensor(item: Mapping[str, Any]) -> str:
    sizes = [f"{size['min']}..{size['max']}" if isinstance(size, dict) else str(size or "?") for size in item["shape"]]
    return f"{item['dtype']} [{', '.join(sizes)}]"


def _describe_modules(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "") if names else ""
