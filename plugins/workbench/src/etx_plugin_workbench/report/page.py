"""Lay the page out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import etx
from etx_plugin_workbench import display
from etx_plugin_workbench.report import charts
from etx_plugin_workbench.report.markup import Markup, tag

Rows = Sequence[Mapping[str, Any]]

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_START = f'<!doctype html>\n<html lang="en"><head>{_HEAD}<title>etx '.encode()
_MARKED = {"compare": "Orange: no other is better in size, accuracy and speed at once.", "tune": "Orange: the winner."}


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_START)) == _START


KIND = etx.FileKind(description="a report of etx", recognizes=_is_report, default_name="report.html")


def write(path: Path, command: str, subject: str, rows: Rows, findings: Sequence[str] = ()) -> None:
    title = f"etx {command} {subject}"
    body = [tag("h1", title), tag("pre", "\n".join(findings)) if findings else None]
    for model in dict.fromkeys(row.get("model") for row in rows):
        body += [
            tag("h2", model) if model else None,
            *_section([row for row in rows if row.get("model") == model], command),
        ]
    style = tag("style", Markup(resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")))
    text = tag("html", tag("head", _HEAD, tag("title", title), style), tag("body", body), lang="en")
    KIND.save(path, f"<!doctype html>\n{text}\n".encode(errors="replace"))


def _section(rows: Rows, command: str) -> list[Markup | None]:
    numbered, table = dict(enumerate(rows, 1)), display.of_exports(rows)
    marked = [number for number, row in numbered.items() if row.get("best")]
    for number, line in enumerate(table):
        line[0] = str(number or "")
    detailed = {number: row for number, row in numbered.items() if row.get("map")}
    shown = max(detailed, key=lambda n: (bool(detailed[n].get("modules")), n in marked, -n), default=None)
    return [
        _table(table, "exports", marked),
        tag("p", _MARKED.get(command), " Latency is this host's, on one thread.", class_="note"),
        tag("div", [charts.scatter(numbered, key) for key in ("latency_ms", "cycles", "bytes")], class_="charts"),
        *(
            _details(number, row, is_open=number == shown or len(rows) == 1)
            for number, row in numbered.items()
            if row.get("map") or row.get("modules")
        ),
    ]


def _table(table: display.Table, kind: str, marked: Sequence[int] = ()) -> Markup:
    lines = [
        tag("tr", [tag("td" if number else "th", cell) for cell in line], class_="best" * (number in marked))
        for number, line in enumerate(table)
    ]
    return tag("div", tag("table", lines, class_=kind), class_="scroll")


def _details(number: int, row: Mapping[str, Any], is_open: bool) -> Markup:
    return tag(
        "details",
        tag("summary", f"{number}. {display.title(row)}"),
        [tag("p", f"Warning: {message}", class_="note") for message in row.get("warnings") or ()],
        charts.modules(row["modules"], row.get("promoted", ())) if row.get("modules") else None,
        charts.partitions(row["map"]) if row.get("map") else None,
        _table(display.of_fallback(row["fallback"]), "fallback") if row.get("fallback") else None,
        **({"open": ""} if is_open else {}),
    )
