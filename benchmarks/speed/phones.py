"""The table of instructions on the emulated Arm cores."""

from __future__ import annotations

import hashlib
import json
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import data
import report
from counting import CORES, Counter

from etx_plugin_deploy._compat import execution_plans

TOOLS = {
    "etx_phone": "etx",
    "etx_a76": "etx, `cpu=cortex-a76`",
    "etx_armv9": "etx, `cpu=armv9`",
    "etx_fp16": "etx, `fp16`",
    **{tool: report.TOOLS[tool] for tool in ("executorch", *report.PEERS)},
}
_OURS = ("etx_phone", "etx_a76", "etx_armv9")
# These are small enough to be counted with their products too, which must give the same to within this share.
_ALSO_EXACT, _MOST_DIFFERENCE = ("mobilenetv3", "minilm"), 0.005
_COLUMNS = ["Model", "Tool", "A53", "A76", "Armv9", "Weights, MB", "Planned, MB"]


def measure(root: Path, name: str, precision: str, tools: Sequence[str], counter: Counter) -> dict[str, Any]:
    """Each tool's fewest instructions on each core, over the files that it built."""
    sample, results = data.read(root, name, "evaluation")[0], {}
    for tool in tools:
        folder = root / f"{name}-{precision}-{tool}"
        # Weights of seven bits run the same instructions.
        paths = [
            folder / file for file in json.loads((folder / "built.json").read_text())["files"] if "7bit" not in file
        ]
        counts = {path: {core: _count(counter, path, sample, core) for core in CORES} for path in paths}
        results[tool] = {core: min(found[core] for found in counts.values()) for core in CORES if paths}
        if not paths:
            continue
        best = min(paths, key=lambda path: counts[path]["cortex-a76"])
        results[tool] |= {"bytes": best.stat().st_size, "planned_bytes": _planned_bytes(best)}
        if name in _ALSO_EXACT:
            share = counts[best]["cortex-a76"] / _count(counter, best, sample, "cortex-a76", exact=True) - 1
            assert abs(share) <= _MOST_DIFFERENCE, f"Without its products, {best} is off by {share:.2%}."
            results[tool]["off_by"] = share
    return results


def _count(counter: Counter, path: Path, sample: Any, core: str, exact: bool = False) -> int:
    """Counts repeat, so each is kept under the file's checksum."""
    key = hashlib.sha256(path.read_bytes() + f"{core} {exact} {counter.qemu}".encode()).hexdigest()
    kept = counter.folder / "counts" / key
    if not kept.exists():
        print(f"Counting {path.parent.name}/{path.name} on {core}", file=sys.stderr)
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(str(counter.count(path, data.as_taken_by(path, sample), core, exact)))
    return int(kept.read_text())


def _planned_bytes(path: Path) -> int | None:
    if path.suffix != ".pte":
        return None
    return sum(execution_plans(path.read_bytes())[0].non_const_buffer_sizes)


def table(rows: report.Rows) -> str:
    lines = [_COLUMNS, ["---"] * len(_COLUMNS)]
    for row in rows:
        for tool, result in row["tools"].items():
            cells = ["export fails", *[""] * 4]
            if result:
                planned = "" if result["planned_bytes"] is None else f"{result['planned_bytes'] / 1e6:.1f}"
                cells = [*(_millions(result[core]) for core in CORES), f"{result['bytes'] / 1e6:.1f}", planned]
            lines.append([f"**{report.title(row)}**" if tool == "etx_phone" else "", TOOLS[tool], *cells])
    return report.markdown(lines)


def _millions(count: int) -> str:
    return f"{count / 1e6:,.{1 if count < 1e8 else 0}f}"


def ratios(rows: report.Rows) -> str:
    def share(tools: Mapping[str, Any], core: str, among: Sequence[str] = _OURS) -> float:
        ours = min(tools[tool][core] for tool in among if tool in tools)
        return ours / min(tools[tool][core] for tool in report.PEERS if tools[tool])

    lines = []
    for row in rows:
        tools = row["tools"]
        line = f"{report.title(row)}: {' / '.join(f'{share(tools, core):.2f}' for core in CORES)} of the better peer's"
        if "etx_fp16" in tools:
            half, full = (tools[tool]["cortex-a76"] for tool in ("etx_fp16", "etx_phone"))
            line += f"; fp16 has {half / full:.2f} of fp32's on the A76"
        lines.append(line)
    for label, among in (("at best", _OURS), ("by default", _OURS[:1])):
        means = (statistics.geometric_mean(share(row["tools"], core, among) for row in rows) for core in CORES)
        lines.append(f"Geometric means, {label}: {' / '.join(f'{mean:.3f}' for mean in means)}")
    off = max((abs(result.get("off_by", 0)) for row in rows for result in row["tools"].values()), default=0)
    return "\n".join([*lines, f"Exact counts differ by up to {off:.3%}."])
