"""Figures as text, for the terminal and the page alike."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

Table = list[list[str]]


def size(count: float) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def milliseconds(value: float) -> str:
    return f"{value:.3g} ms" if value < 100 else f"{value:.0f} ms"


COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "bytes": ("size", size),
    "sqnr_db": ("SQNR", "{:.1f} dB".format),
    "kl_divergence": ("KL", "{:.3g}".format),
    "top1_agreement": ("top-1", "{:.1%}".format),
    "delegated_share": ("delegated", "{:.0%}".format),
    "latency_ms": ("host latency", milliseconds),
    "cycles": ("NPU cycles", "{:,.0f}".format),
}


def title(row: Mapping[str, Any]) -> str:
    return row.get("name") or row["recipe"]


def of_exports(rows: Sequence[Mapping[str, Any]]) -> Table:
    shown = {key: column for key, column in COLUMNS.items() if any(row.get(key) is not None for row in rows)}
    metrics = list(dict.fromkeys(name for row in rows for name in row.get("metrics") or ()))
    table = [["", "export", *(name for name, _ in shown.values()), *metrics, "status"]]
    for row in rows:
        figures = ["" if row.get(key) is None else show(row[key]) for key, (_, show) in shown.items()]
        scores = [(row.get("metrics") or {}).get(name) for name in metrics]
        figures += [f"{score['program']:.4g} (float {score['float']:.4g})" if score else "" for score in scores]
        status = ": ".join(filter(None, [row["status"], " ".join((row.get("reason") or "").split())]))
        table.append(["*" if row.get("best") else "", title(row), *figures, status])
    return table


def of_modules(modules: Sequence[Mapping[str, Any]]) -> Table:
    lines = [
        [item["name"], f"{item['noise_share']:.1%}", f"{item['sqnr_db']:.1f} dB", f"{item['weights']:,}"]
        for item in modules
    ]
    return [["module", "of the noise", "SQNR alone", "weights"], *lines]


def of_fallback(fallback: Sequence[Mapping[str, Any]]) -> Table:
    def where(names: Sequence[str]) -> str:
        return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")

    lines = [[entry["op"], str(entry["count"]), where(entry["modules"]), entry["reason"]] for entry in fallback]
    return [["operator", "count", "in", "reason"], *lines]


def print_table(table: Table, err: bool = False) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip(), err=err)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def say(message: str) -> None:
    click.echo(message, err=True)


def warn_of(rows: Sequence[Mapping[str, Any]]) -> None:
    """Each warning once, with the exports that gave it."""
    givers: dict[str, list[str]] = {}
    for row in rows:
        for message in row.get("warnings") or ():
            givers.setdefault(message, []).append(title(row))
    for message, names in givers.items():
        say(f"warning: {', '.join(names)}: {message}" if len(rows) > 1 else f"warning: {message}")
