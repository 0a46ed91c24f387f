"""Time a method on the host's runtime. ``measure`` runs in a child process, which has loaded nothing else."""

from __future__ import annotations

import collections
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from etx.errors import RunError
from etx.registry import discovery
from etx.runtime import host
from etx.runtime.program import load
from etx_builtins.checking import _compat

_FEWEST_RUNS, _MOST_PROFILED_RUNS = 5, 9


def measure(
    program: bytes, manifest: Mapping[str, Any], name: str, inputs: list[torch.Tensor], threads: int, seconds: float
) -> dict[str, Any]:
    """Return the method's latency, load time and memory use, and a breakdown of its time."""
    _use_threads(threads)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    method = host.HostMethod(program, name, manifest.get("backends", ()), manifest.get("operators", ()))
    load_ms = (time.perf_counter() - start) * 1000
    (first_ms,) = _time_calls(lambda: method(inputs), 1, 0)
    memory = psutil.Process().memory_info().rss - before
    times = _time_calls(lambda: method(inputs), _FEWEST_RUNS, seconds)
    low, median, high = statistics.quantiles(times, method="inclusive")
    return {
        "runs": len(times),
        "latency_ms": round(median, 4),
        "min_ms": round(min(times), 4),
        "spread": round((high - low) / median, 3),
        "first_run_ms": round(first_ms, 3),
        "load_ms": round(load_ms, 3),
        "memory_bytes": max(memory, 0) + len(program),
        "breakdown": breakdown(program, name, inputs, min(len(times) // 4 + 1, _MOST_PROFILED_RUNS)),
    }


def measure_generation(path: Path, threads: int, seconds: float) -> dict[str, Any]:
    """Return the generation speed, as measured by the first plugin that can generate with the program."""
    _use_threads(threads)
    program = load(path)
    offers = (
        plugin.call("time_generation", RunError, program=program, seconds=seconds) for plugin in discovery.all_plugins()
    )
    return dict(next(filter(None, offers), {}))


def _use_threads(count: int) -> None:
    """Limit the runtime to ``count`` threads, and the process to as many cores.

    A backend with its own thread pool ignores the runtime's setting, and starts one thread for each core.
    """
    host.runtime()
    _compat.use_threads(count)
    if hasattr(process := psutil.Process(), "cpu_affinity"):
        process.cpu_affinity(process.cpu_affinity()[-count:])


def _time_calls(call: Callable[[], object], fewest: int, seconds: float) -> list[float]:
    """Return the milliseconds of each call, after calling at least ``fewest`` times and for at least ``seconds``."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < fewest or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1000)
    return times


def breakdown(program: bytes, name: str, inputs: list[torch.Tensor], runs: int) -> list[dict[str, Any]]:
    """Run the method again with the runtime's tracer on. Return a row for each partition and each kind of kernel."""
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    loaded = host.runtime().load_program(program, enable_etdump=True, debug_buffer_size=0)
    method = loaded.load_method(name)
    for _ in range(runs + 1):
        method.execute(inputs)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace")
        loaded.write_etdump_result_to_file(str(path), str(path.with_suffix(".bin")))
        blocks = deserialize_from_etdump_flatcc(path.read_bytes()).run_data if path.exists() else []
    traced = [_rows(block.events or ()) for block in blocks[-runs:]]
    rows = [
        rows[0] | {"ms": statistics.median(row["ms"] for row in rows)}
        for rows in zip(*(run for run in traced if len(run) == len(traced[0])), strict=True)
    ]
    total = sum(row["ms"] for row in rows) or 1
    return [
        row | {"ms": round(row["ms"], 4), "share": round(row["ms"] / total, 4)}
        for row in sorted(rows, key=lambda row: -row["ms"])
    ]


def _rows(events: Any) -> list[dict[str, Any]]:
    rows: dict[Any, dict[str, Any]] = {}
    inside: collections.Counter[str] = collections.Counter()
    partitions, kernel = 0, ""
    for event in (item.profile_event for item in events if item.profile_event):
        ms = (event.end_time - event.start_time) / 1e6
        if event.delegate_debug_id_str:  # A backend's own events precede the call that contains them.
            inside[re.sub(r" #\d+$", "", event.delegate_debug_id_str)] += ms
        elif event.name == "DELEGATE_CALL":
            if event.instruction_id not in rows:
                partitions += 1
                steps = {step: round(value, 3) for step, value in inside.most_common()}
                rows[event.instruction_id] = {"kind": "partition", "name": f"partition {partitions}", "steps_ms": steps}
            _add_call(rows[event.instruction_id], ms)
            inside.clear()
        elif (event.name or "").startswith("native_call_"):
            kernel = event.name.removeprefix("native_call_")
        elif event.name == "OPERATOR_CALL":  # This follows the kernel's own event, which a custom kernel lacks.
            name, kernel = kernel or "custom kernels", ""
            _add_call(rows.setdefault(name, {"kind": "fallback", "name": name}), ms)
    return list(rows.values())


def _add_call(row: dict[str, Any], ms: float) -> None:
    row |= {"calls": row.get("calls", 0) + 1, "ms": row.get("ms", 0) + ms}
