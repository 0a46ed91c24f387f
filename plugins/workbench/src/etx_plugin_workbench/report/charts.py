"""The charts: accuracy against a cost, each module's share of the noise, and the partitions in order."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etx_plugin_workbench import display
from etx_plugin_workbench.report.markup import Markup, tag

_WIDTH, _HEIGHT = 440, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 32, 16, 34
# Float programs are far above this, and would squeeze the others into a line.
_EXACT_DB = 60
_MOST_MODULES = 20
_RADIUS = 9


def scatter(rows: Mapping[int, Mapping[str, Any]], key: str) -> Markup | None:
    """``rows`` are by their numbers in the table, which label the points."""
    points = {number: row for number, row in rows.items() if row.get(key) and row.get("sqnr_db") is not None}
    if not points:
        return None
    name, show = display.COLUMNS[key]
    inexact = [row["sqnr_db"] for row in points.values() if row["sqnr_db"] < _EXACT_DB]
    has_exact = len(inexact) < len(points)
    levels = _ticks(min(inexact, default=_EXACT_DB) - 1, max(inexact, default=_EXACT_DB) + 1)
    top = 2 * levels[-1] - levels[-2] if has_exact else levels[-1]
    costs = _ticks(0, max(row[key] for row in points.values()) * 1.05)
    x, y = _scale(0, costs[-1], _LEFT, _WIDTH - _RIGHT), _scale(levels[0], top, _HEIGHT - _BOTTOM, _TOP)
    parts = []
    for level, text in [*((level, f"{level:g}") for level in levels), *[(top, "exact")] * has_exact]:
        parts.append(tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y(level), y2=y(level), class_="grid"))
        parts.append(tag("text", text, x=_LEFT - 6, y=y(level) + 4, text_anchor="end"))
    for cost in costs:
        parts.append(
            tag("text", show(cost) if cost else "0", x=x(cost), y=_HEIGHT - _BOTTOM + 22, text_anchor="middle")
        )
    placed: list[tuple[float, float]] = []
    for number, row in points.items():
        spot = across, down = x(row[key]), y(row["sqnr_db"] if row["sqnr_db"] < _EXACT_DB else top)
        while any(math.dist((across, down), other) < 2 * _RADIUS for other in placed):
            across += _RADIUS if spot[0] < _WIDTH / 2 else -_RADIUS  # Moved aside, on a line to its true place.
        placed.append((across, down))
        hint = tag("title", f"{display.title(row)}: {row['sqnr_db']:.1f} dB, {show(row[key])}")
        tie = tag("line", x1=spot[0], y1=down, x2=across, y2=down)
        disc, label = tag("circle", cx=across, cy=down, r=_RADIUS), tag("text", number, x=across, y=down + 4)
        parts.append(tag("g", hint, tie, disc, label, class_="point best" if row.get("best") else "point"))
    title = f"SQNR in dB against {name}"
    chart = tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), chart)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _ticks(low: float, high: float) -> list[float]:
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.001)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def modules(ranking: Sequence[Mapping[str, Any]], promoted: Sequence[str]) -> Markup:
    lines = []
    for item in ranking[:_MOST_MODULES]:
        width = f"width:{100 * item['noise_share'] / (ranking[0]['noise_share'] or 1):.1f}%"
        bar = tag("div", class_="bar best" if item["name"] in promoted else "bar", style=width)
        figures = f"{item['noise_share']:.1%}, {item['sqnr_db']:.1f} dB alone"
        lines.append(tag("tr", tag("th", item["name"]), tag("td", bar, class_="track"), tag("td", figures)))
    rest = ranking[_MOST_MODULES:]
    more = f"{len(rest)} more make {sum(item['noise_share'] for item in rest):.1%}. " * bool(rest)
    caption = "Each module's share of the quantization noise. " + more + "Orange ones were promoted." * bool(promoted)
    return tag("figure", tag("figcaption", caption), tag("table", lines, class_="modules"), class_="wide")


def partitions(stretches: Sequence[Mapping[str, Any]]) -> Markup:
    blocks = [
        tag(
            "div",
            class_="delegate" if part["backend"] else "cpu",
            style=f"flex-grow:{part['ops']}",
            title=f"{part['backend'] or 'CPU kernels'}: {part['ops']} operators, from {part['from']} to {part['to']}",
        )
        for part in stretches
    ]
    count = sum(bool(part["backend"]) for part in stretches)
    caption = f"Operators in the order they run. Blue: delegated, in partitions: {count}. Grey: CPU kernels."
    return tag("figure", tag("figcaption", caption), tag("div", blocks, class_="map"), class_="wide")
