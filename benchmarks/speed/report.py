"""The results as a table, as ratios, and as a chart."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import zoo

TOOLS = {
    "etx": "etx, XNNPACK",
    "etx_dynamic": "The same, 1 to 256 tokens",
    "etx_openvino": "etx, OpenVINO",
    "executorch": "ExecuTorch",
    "onnxruntime": "ONNX Runtime",
    "litert": "LiteRT",
}
PEERS = ("onnxruntime", "litert")
_OURS = ("etx", "etx_openvino")
_COLUMNS = "Model|Tool|1 thread, ms|2 threads, ms|Of peak rate|Size, MB|SQNR, dB|Export, s|Export's memory, GB"

Rows = Sequence[dict[str, Any]]


def title(row: dict[str, Any]) -> str:
    return f"{zoo.MODELS[row['model']].title}, {row['precision']}"


def _time(result: dict[str, Any] | None) -> str:
    return f"{result['ms']:.{1 if result['ms'] < 100 else 0}f} ±{result['spread'] / 2:.0%}" if result else ""


def table(rows: Rows) -> str:
    lines = [_COLUMNS.split("|"), ["---"] * len(_COLUMNS.split("|"))]
    two = {title(row): row["tools"] for row in rows if row["threads"] == 2}
    for row in (row for row in rows if row["threads"] == 1):
        for tool, result in row["tools"].items():
            cells = ["export fails", *[""] * 6]
            if "ms" in result:
                cells = [
                    *(_time(result), _time(two.get(title(row), {}).get(tool))),
                    *(f"{row['ms_at_peak'] / result['ms']:.0%}", f"{result['bytes'] / 1e6:.1f}"),
                    *(f"{result['sqnr_db']:.1f}", f"{result['seconds']:.0f}", f"{result['peak_bytes'] / 1e9:.1f}"),
                ]
            lines.append([f"**{title(row)}**" if tool == "etx" else "", TOOLS[tool], *cells])
    return markdown(lines)


def markdown(lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _fastest(tools: dict[str, Any], among: Sequence[str]) -> str:
    return min(among, key=lambda tool: tools[tool].get("ms", float("inf")))


def ratios(rows: Rows) -> str:
    lines = []
    for threads in sorted({row["threads"] for row in rows}):
        shares, on_xnnpack = [], []
        for row in (row for row in rows if row["threads"] == threads):
            tools = row["tools"]
            best, peer = _fastest(tools, _OURS), _fastest(tools, PEERS)
            ours, xnnpack = tools[best], tools["etx"]
            on_xnnpack.append(xnnpack["ms"] / tools[peer]["ms"])
            shares.append(ours["ms"] / tools[peer]["ms"])
            parts = [f"{TOOLS[best]} has {shares[-1]:.2f} of the time of {TOOLS[peer]} ({tools[peer]['file']})"]
            if row["precision"] == "int8" and threads == 1:
                parts.append(f"{ours['sqnr_db'] - tools[peer]['sqnr_db']:+.1f} dB against it")
            parts.append(f"XNNPACK has {on_xnnpack[-1]:.2f}")
            if "ms" in tools["executorch"]:
                parts.append(f"{tools['executorch']['ms'] / xnnpack['ms']:.2f} times as fast as ExecuTorch's recipe")
            if "ms" in tools.get("etx_dynamic", ()):
                parts.append(f"dynamic over static {tools['etx_dynamic']['ms'] / xnnpack['ms']:.2f}")
            lines.append(f"{title(row)}: {'; '.join(parts)}")
        rates = {f"{row['precision']} {row['rate'] / 1e9:.0f} G/s" for row in rows if row["threads"] == threads}
        means = f"{statistics.geometric_mean(shares):.3f}, and {statistics.geometric_mean(on_xnnpack):.3f} on XNNPACK"
        lines.append(f"Threads: {threads}. Geometric mean {means}. Peak rate: {', '.join(sorted(rates))}.\n")
    return "\n".join(lines)


def chart(rows: Rows, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["threads"] == 1]
    figure = Figure(figsize=(8, 1.2 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (tool, colour) in enumerate(
        {"executorch": "#999", "onnxruntime": "#0072b2", "litert": "#e69f00"}.items()
    ):
        found = {index: row["tools"] for index, row in enumerate(rows) if "ms" in row["tools"][tool]}
        shares = [tools[tool]["ms"] / tools[_fastest(tools, _OURS)]["ms"] for tools in found.values()]
        bars = axes.barh([index + (place - 1) * 0.27 for index in found], shares, 0.25, color=colour, label=TOOLS[tool])
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=1, label="etx", zorder=0)
    axes.set_yticks(range(len(rows)), [title(row) for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Time over that of etx's faster backend, on one thread. A longer bar is slower.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "etx"}):
        figure.savefig(path, metadata={"Date": None})
