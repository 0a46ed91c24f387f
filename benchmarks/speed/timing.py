"""Load what the tools built, and time it interleaved in this one process."""

from __future__ import annotations

import functools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import data
import numpy as np
import torch
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime

# Prepares a call on a sample. Only the call that it returns is timed.
Loaded = Callable[[Sequence[Any]], Callable[[], Any]]


def _executorch(path: Path, threads: int) -> Loaded:
    import executorch.kernels.quantized  # noqa: F401

    program = Runtime.get().load_program(path)
    method = program.load_method("forward")

    def prepare(sample: Sequence[Any]) -> Callable[[], Any]:
        inputs = [torch.as_tensor(array) for array in sample]
        return lambda keep_alive=program: method.execute(inputs)[0]

    return prepare


def _onnxruntime(path: Path, threads: int) -> Loaded:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Its threads spin within a run, and stop after it, so that they take no core from the next contestant.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def prepare(sample: Sequence[Any]) -> Callable[[], Any]:
        feed = {item.name: array for item, array in zip(session.get_inputs(), sample, strict=True)}
        return lambda: session.run(None, feed)[0]

    return prepare


def _litert(path: Path, threads: int) -> Loaded:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    inputs = sorted(interpreter.get_input_details(), key=lambda item: item["name"])
    output = interpreter.get_output_details()[0]

    def prepare(sample: Sequence[Any]) -> Callable[[], Any]:
        arrays = []
        for item, array in zip(inputs, sample, strict=True):
            scale, zero = item["quantization"]
            array = array.transpose(0, 2, 3, 1) if array.ndim == 4 else array
            array = np.clip(np.round(array / scale) + zero, -128, 127) if scale else array
            arrays.append(np.ascontiguousarray(array, item["dtype"]))

        def call() -> Any:
            for item, array in zip(inputs, arrays, strict=True):
                interpreter.set_tensor(item["index"], array)
            interpreter.invoke()
            result, (scale, zero) = interpreter.get_tensor(output["index"]), output["quantization"]
            return (result.astype(np.float32) - zero) * scale if scale else result

        return call

    return prepare


_LOADERS = {".pte": _executorch, ".onnx": _onnxruntime, ".tflite": _litert}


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
