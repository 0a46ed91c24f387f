"""etx against ExecuTorch's own recipes, ONNX Runtime and LiteRT. ``nox -s benchmark -- speed`` runs it."""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import data
import report
import timing
import zoo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"Of {', '.join(zoo.MODELS)}. The default is all.")
    parser.add_argument("--litert-python", required=True, help="The Python that has litert-torch.")
    parser.add_argument("--folder", type=Path, default=Path("build/speed"), help="For the programs and the results.")
    parser.add_argument("--reuse", nargs="*", default=(), metavar="TOOL", help="Keep what these tools have built.")
    parser.add_argument("--threads", nargs="*", type=int, default=(1, 2))
    parser.add_argument("--seconds", type=float, default=10, help="For each row of the table.")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)

    tools = {}
    for name in given.models or zoo.MODELS:
        if not (given.folder / f"{name}.npz").exists():
            data.write(given.folder, name)
        for precision in ("fp32", "int8") if zoo.MODELS[name].int8 else ("fp32",):
            only = {"etx_dynamic": name == "minilm", "etx_avx2": (name, precision) == ("resnet18", "fp32")}
            tools[name, precision] = [tool for tool in report.TOOLS if only.get(tool, True)]
            for tool in tools[name, precision]:
                _build(given, tool, name, precision)

    rows: list[dict[str, Any]] = []
    for threads in given.threads:
        rates = {precision: timing.peak_rate(precision, threads) for precision in {key[1] for key in tools}}
        for (name, precision), names in tools.items():
            results = timing.measure(given.folder, name, precision, names, threads, given.seconds)
            at_peak = data.operations(given.folder, name) / rates[precision] * 1000
            row = {"model": name, "precision": precision, "threads": threads, "rate": rates[precision]}
            rows.append(row | {"ms_at_peak": at_peak, "tools": results})
    (given.folder / "results.json").write_text(json.dumps(rows, indent=1))
    print(report.table(rows), report.ratios(rows), sep="\n\n")
    report.chart(rows, given.folder / "speed.svg")


def _build(given: argparse.Namespace, tool: str, name: str, precision: str) -> None:
    """Each in a process of its own, which gives its peak memory."""
    folder = given.folder / f"{name}-{precision}-{tool}"
    if tool in given.reuse and (folder / "built.json").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    print(f"Building {folder.name}", file=sys.stderr)
    python = given.litert_python if tool == "litert" else sys.executable
    command = [python, Path(__file__).with_name("build.py"), tool, name, precision, given.folder]
    with folder.with_suffix(".log").open("w") as log:
        subprocess.run(command, stdout=log, stderr=log, check=True)


main()
