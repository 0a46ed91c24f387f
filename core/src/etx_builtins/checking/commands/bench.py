"""``etx bench``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from etx.cli import output, progress
from etx.errors import UsageError
from etx.job.flags import runner_flags
from etx.program import manifest as manifests
from etx.program.summary import size
from etx.registry import catalog, versions
from etx.runtime import runners

_PATH = click.Path(path_type=Path)
_MOST_ROWS = 12
_OTHER_FIGURES = [
    ("instructions", "instructions", "{:,}"),
    ("prompt_tokens", "prompt", "{} tokens"),
    ("time_to_first_token_ms", "first token", "{:.4g} ms"),
    ("prefill_tokens_per_second", "prefill", "{:.4g} tokens/s"),
    ("decode_tokens_per_second", "decoding", "{:.4g} tokens/s"),
    ("note", "note", "{}"),
]


@click.command()
@click.argument("path", metavar="OUT.pte", type=_PATH)
@click.option("--threads", type=click.IntRange(1, 256), default=1, show_default=True, metavar="N")
@click.option("--inputs", type=_PATH, metavar="IN.npz", help="Time its first sample, not made-up inputs.")
@click.option("--method", metavar="NAME", help="The method to time, if the program has several.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=2.0, metavar="S", help="How long to time it for.")
@runner_flags
@click.option("--debug", is_flag=True, help="Show tracebacks.")
@output.json_flag
def bench(
    path: Path,
    threads: int,
    inputs: Path | None,
    method: str | None,
    seconds: float,
    runner: str | None,
    runner_options: Mapping[str, Any],
    debug: bool,
    as_json: bool,
) -> None:
    """Measure a program's latency, load time and memory, and on this machine show where the time goes.

    Under an emulator it counts instructions, which are not times.
    """
    program, manifest = manifests.read_artifact(path)
    if inputs and not inputs.is_file():
        raise UsageError(f"The file {inputs} does not exist.", "Check the path.", code="missing-file")
    catalog.require("ExecuTorch", versions.checks())
    warnings = [] if manifest else [manifests.missing(path)]
    with progress.working(debug) as report:
        chosen = runners.named(runner, runner_options, report)
        report("Counting instructions" if chosen and chosen.is_emulated else "Timing")
        from etx_builtins.checking.timing import time_program

        result = time_program(program, manifest, method, inputs, warnings.append, threads, seconds, path, chosen)
    for message in warnings:
        output.warn(message)
    if as_json:
        output.print_json(result)
    else:
        _print(path, result)


def _print(path: Path, result: Mapping[str, Any]) -> None:
    shapes = ", ".join(f"{name} {shape}" for name, shape in result["inputs"].items())
    click.echo(f"{path}: {result['method']}({shapes}) on {result['runner']}, threads: {result['threads']}")
    figures = []
    if "latency_ms" in result:
        spread = f" ±{result['spread'] / 2:.0%}" if "spread" in result else ""
        runs = f", the median of {result['runs']} runs" if "runs" in result else ""
        figures.append(("latency", f"{result['latency_ms']:.4g} ms{spread}{runs}"))
    if "load_ms" in result and "first_run_ms" in result:
        figures.append(("load", f"{result['load_ms']:.4g} ms, and {result['first_run_ms']:.4g} ms for the first run"))
    if "memory_bytes" in result:
        figures.append(("memory", size(result["memory_bytes"])))
    figures += [(label, form.format(result[key])) for key, label, form in _OTHER_FIGURES if result.get(key)]
    output.print_rows(figures, "  ")
    if "breakdown" in result:
        _print_breakdown(result["breakdown"])


def _print_breakdown(parts: Sequence[Mapping[str, Any]]) -> None:
    rows = [(f"{part['share']:6.1%}", f"{part['ms']:8.3f} ms", part["name"], _detail(part)) for part in parts]
    if rest := parts[_MOST_ROWS:]:
        share, ms = (sum(part[key] for part in rest) for key in ("share", "ms"))
        rows[_MOST_ROWS:] = [(f"{share:6.1%}", f"{ms:8.3f} ms", f"{len(rest)} more", "--json lists them")]
    click.echo("\nWhere the time goes" if rows else "\nThis runtime was built without its tracer.")
    output.print_rows(rows, "  ")


def _detail(part: Mapping[str, Any]) -> str:
    if part["kind"] == "fallback":
        return f"{part['calls']} x, on a CPU kernel"
    total = sum(part["steps_ms"].values()) or 1
    return ", ".join(f"{step} {ms / total:.0%}" for step, ms in list(part["steps_ms"].items())[:2] if ms)
