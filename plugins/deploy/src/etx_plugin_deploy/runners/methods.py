"""Build an ``etx.Runner`` from sessions of the C++ runner."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import etx
from etx_plugin_deploy.runners.session import Launch, Session

Measure = Callable[[bytes, str, list[Any], int, float], Mapping[str, Any]]


class Method:
    """A method runs in a session. Closing it also closes the methods that were loaded with it."""

    def __init__(self, session: Session, name: str) -> None:
        self._session, self._name = session, name

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self._session.run(self._name, inputs)

    def close(self) -> None:
        self._session.close()


def runner(name: str, launch: Launch, note: str = "", count: Measure | None = None) -> etx.Runner:
    """Return a runner for ``launch``. An emulator passes ``count``, which counts instructions in place of timing."""
    return etx.Runner(
        name,
        functools.partial(load, launch),
        note,
        load_all=functools.partial(load_all, launch),
        measure=count or functools.partial(_timed, launch),
        note_for=_note_for,
        is_emulated=count is not None,
    )


def load(launch: Launch, program: bytes, name: str) -> Method:
    return load_all(launch, program, [name], False)[name]


def load_all(launch: Launch, program: bytes, names: Sequence[str], shares_state: bool) -> dict[str, Method]:
    session = Session(launch)
    session.load(program, names, shares_state)
    return {name: Method(session, name) for name in names}


def _timed(
    launch: Launch, program: bytes, name: str, inputs: list[Any], threads: int, seconds: float
) -> dict[str, Any]:
    """Time a method by the runner's own clock, which leaves out the transfer of the tensors."""
    session = Session(launch)
    try:
        load_ms = session.load(program, [name], False, threads)
        memory, (first, *times) = session.time(name, inputs, seconds)
    finally:
        session.close()
    low, median, high = statistics.quantiles(times, method="inclusive")
    return {
        "runs": len(times),
        "latency_ms": round(median, 4),
        "min_ms": round(min(times), 4),
        "spread": round((high - low) / median, 3) if median else 0.0,
        "first_run_ms": round(first, 3),
        "load_ms": round(load_ms, 3),
        "memory_bytes": memory,
    }


def _note_for(program: bytes) -> str:
    used = [name for name in ("update_cache", "custom_sdpa") if f"llama::{name}".encode() in program]
    if not used:
        return ""
    return f"ExecuTorch's wheel has {' and '.join(used)} only for Python, so a plain kernel of etx stood in."
