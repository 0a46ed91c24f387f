"""Load what the tools built, and time it interleaved in this one process."""

from __future__ import annotations

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import data
import numpy as np
import peers
import torch
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime


def _executorch(path: Path, threads: int) -> peers.Loaded:
    import executorch.kernels.quantized  # noqa: F401

    program = Runtime.get().load_program(path)
    method = program.load_method("forward")

    def prepare(sample: Sequence[Any]) -> Callable[[], Any]:
        inputs = [torch.as_tensor(array) for array in data.as_taken_by(path, sample)]
        return lambda keep_alive=program: method.execute(inputs)[0]

    return prepare


_LOADERS = {".pte": _executorch, **peers.LOADERS}


def use_threads(threads: int) -> None:
    torch.set_num_threads(1)
    _unsafe_reset_threadpool(threads)


def interleaved(calls: Sequence[Callable[[], Any]], seconds: float) -> list[list[float]]:
    """Milliseconds of each call. A quick one is warmed before each timing: its rivals have emptied the caches."""
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 6 or time.perf_counter() < deadline:
        for call, found in zip(calls, times, strict=True):
            for _ in range(0 if found and found[-1] > 60 else 1 if not found or found[-1] > 8 else 4):
                call()
            start = time.perf_counter()
            call()
            found.append((time.perf_counter() - start) * 1000)
    return [found[1:] for found in times]


def measure(
    root: Path, name: str, precision: str, tools: Sequence[str], threads: int, seconds: float
) -> dict[str, Any]:
    """Each tool's figures. Where it built several files, those of the fastest that is not plainly wrong."""
    use_threads(threads)
    samples, expected = data.read(root, name, "evaluation"), data.read(root, name, "expected")
    results, rows, calls = {}, [], []
    for tool in tools:
        folder = root / f"{name}-{precision}-{tool}"
        built = json.loads((folder / "built.json").read_text())
        results[tool] = {"error": built.get("error")}
        for path in (folder / file for file in built["files"]):
            prepare = _LOADERS[path.suffix](path, threads)
            row = built | {"tool": tool, "file": path.stem, "bytes": path.stat().st_size}
            if threads == 1:
                count = len(samples) if precision == "int8" else 1
                got = np.stack([np.array(prepare(sample)()) for sample in samples[:count]])
                row["sqnr_db"] = _sqnr(np.stack([output for (output,) in expected[:count]]), got)
            rows.append(row)
            calls.append(prepare(samples[0]))
    for row, times in zip(rows, interleaved(calls, seconds), strict=True):
        low, median, high = statistics.quantiles(times, method="inclusive")
        row |= {"ms": median, "spread": (high - low) / median}
    for tool in {row["tool"] for row in rows}:
        own = [row for row in rows if row["tool"] == tool]
        # Settings that are equally fast, to within the noise, are told apart by their accuracy.
        near = [row for row in own if row["ms"] <= 1.03 * min(other["ms"] for other in own)]
        results[tool] = max(near, key=lambda row: min(row.get("sqnr_db", 0), 60)) | {"ms": min(r["ms"] for r in own)}
    return results


def peak_rate(precision: str, threads: int) -> float:
    """Operations a second, of the best of a few large linears through XNNPACK."""
    import etx

    rates = []
    for rows, width in ((512, 512), (256, 1024)):
        x, layers = torch.randn(rows, width), [torch.nn.Linear(width, width) for _ in range(4)]
        recipe = "xnnpack/fp32" if precision == "fp32" else "xnnpack/int8-dynamic"
        buffer = etx.export(torch.nn.Sequential(*layers).eval(), (x,), recipe, verify=False).buffer
        use_threads(threads)
        program = Runtime.get().load_program(buffer)
        (times,) = interleaved([functools.partial(program.load_method("forward").execute, [x])], 1)
        rates.append(len(layers) * 2 * rows * width**2 / statistics.median(times) * 1000)
    return max(rates)


def _sqnr(expected: Any, got: Any) -> float:
    noise = np.square(got.astype(np.float64) - expected).sum()
    return float(10 * np.log10(np.square(expected, dtype=np.float64).sum() / max(noise, 1e-30)))


def _rows(folder: str, cases: list[Any], threads: int, seconds: float) -> list[dict[str, Any]]:
    rates = {precision: peak_rate(precision, threads) for precision in {case[1] for case in cases}}
    return [
        {
            **{"model": name, "precision": precision, "threads": threads, "rate": rates[precision]},
            "ms_at_peak": data.operations(Path(folder), name) / rates[precision] * 1000,
            "tools": measure(Path(folder), name, precision, tools, threads, seconds),
        }
        for name, precision, tools in cases
    ]


if __name__ == "__main__":
    print(json.dumps(_rows(*json.loads(sys.argv[1]))))
