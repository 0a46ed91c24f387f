"""etx against ExecuTorch's own recipes, ONNX Runtime and LiteRT: times on this machine, and instructions on Arm.

``nox -s benchmark -- speed`` runs it.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import counting
import data
import phones
import report
import timing
import zoo

Cases = dict[tuple[str, str], list[str]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"Of {', '.join(zoo.MODELS)}. The default is all.")
    parser.add_argument("--litert-python", required=True, help="The Python that has litert-torch.")
    parser.add_argument("--arm-python", type=Path, help="A conda environment for aarch64 that has the peers.")
    parser.add_argument("--qemu", help="A QEMU that gets SME right.")
    parser.add_argument("--only", choices=["host", "arm"])
    parser.add_argument("--folder", type=Path, default=Path("build/speed"), help="For the programs and the results.")
    parser.add_argument("--reuse", nargs="*", default=(), metavar="TOOL", help="Keep what these tools have built.")
    parser.add_argument("--threads", nargs="*", type=int, default=(1, 2))
    parser.add_argument("--seconds", type=float, default=10, help="For each row of the table.")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    if given.only != "arm":
        _on_the_host(given, _built(given, report.TOOLS))
    if given.only != "host":
        _on_arm(given, _built(given, phones.TOOLS))


def _on_the_host(given: argparse.Namespace, cases: Cases) -> None:
    rows: list[dict[str, Any]] = []
    for threads in given.threads:
        # OpenVINO takes as many threads as its process had cores when it started, so each count has a process.
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[-threads:]))
        request = json.dumps(
            [str(given.folder), [[*key, tools] for key, tools in cases.items()], threads, given.seconds]
        )
        rows += json.loads(subprocess.check_output(["taskset", "-c", cores, sys.executable, timing.__file__, request]))
    (given.folder / "results.json").write_text(json.dumps(rows, indent=1))
    print(report.table(rows), report.ratios(rows), sep="\n\n")
    report.chart(rows, given.folder / "speed.svg")


def _on_arm(given: argparse.Namespace, cases: Cases) -> None:
    counter = counting.Counter(given.arm_python.resolve(), given.folder, given.qemu)
    rows = [
        {"model": name, "precision": precision, "tools": phones.measure(given.folder, name, precision, tools, counter)}
        for (name, precision), tools in cases.items()
    ]
    (given.folder / "counts.json").write_text(json.dumps(rows, indent=1))
    print(phones.table(rows), phones.ratios(rows), sep="\n\n")


def _built(given: argparse.Namespace, tools: Iterable[str]) -> Cases:
    cases = {}
    for name in given.models or zoo.MODELS:
        if not (given.folder / f"{name}.npz").exists():
            data.write(given.folder, name)
        for precision in ("fp32", "int8") if zoo.MODELS[name].int8 else ("fp32",):
            only = {
                "etx_dynamic": name == "minilm",
                # Elsewhere these give the default's program, or in int8 both the same.
                "etx_a76": precision == "int8" and zoo.MODELS[name].int8 == "dynamic",
                "etx_armv9": (name, precision) == ("resnet18", "fp32"),
                "etx_fp16": name in ("resnet18", "minilm") and precision == "fp32",
            }
            cases[name, precision] = [tool for tool in tools if only.get(tool, True)]
            for tool in cases[name, precision]:
                _build(given, tool, name, precision)
    return cases


def _build(given: argparse.Namespace, tool: str, name: str, precision: str) -> None:
    """Each in a process of its own, which gives its peak memory."""
    folder = given.folder / f"{name}-{precision}-{tool}"
    if {tool, folder.name} & set(given.reuse) and (folder / "built.json").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    print(f"Building {folder.name}", file=sys.stderr)
    python = given.litert_python if tool == "litert" else sys.executable
    command = [python, Path(__file__).with_name("build.py"), tool, name, precision, given.folder]
    with folder.with_suffix(".log").open("w") as log:
        subprocess.run(command, stdout=log, stderr=log, check=True)
    given.reuse = [*given.reuse, folder.name]  # Both tables have the peers.


main()
