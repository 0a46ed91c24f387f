"""Run the functions of ``tasks.py`` in worker processes, and give every ending as an outcome."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import etx

# What a task returned, or what ``failure`` makes of its error.
Outcome = dict[str, Any]

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Task:
    """A function of ``tasks.py`` and its arguments. It runs in ``folder``."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = math.inf
    folder: str | None = None


def failure(error: etx.EtxError) -> Outcome:
    """``raised`` is the type of the exception behind it, which tells failures of one code apart."""
    links: list[BaseException] = [error]
    while links[-1].__cause__ is not None and links[-1].__cause__ not in links:
        links.append(links[-1].__cause__)
    return {
        "status": "unavailable" if isinstance(error, etx.UnavailableError) else "failed",
        "reason": error.cause,
        "remedy": error.remedy,
        "code": error.code,
        "exit_code": error.exit_code,
        "pass_name": error.pass_name,
        "raised": type(links[-1]).__name__,
    }


def _pool(jobs: int | None, memory: int | None, one_thread: bool, reuse: bool = False) -> etx.WorkerPool:
    # Threads that spin as they wait would take the cores of the other workers.
    variables = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}
    variables |= dict.fromkeys(_THREADS if one_thread else (), "1")
    return etx.WorkerPool(jobs, memory=memory, variables=variables, reuse=reuse)


def _outcomes(
    pool: etx.WorkerPool, tasks: Sequence[Task], until: Callable[[], bool] = lambda: False
) -> Iterator[tuple[int, Outcome]]:
    calls = [etx.Task(f"{__package__}.tasks:run", (t.name, t.arguments), t.timeout, t.folder) for t in tasks]
    for index, result in pool.run(calls, until):
        yield index, failure(result) if isinstance(result, etx.EtxError) else result


def run_all(
    tasks: Sequence[Task],
    jobs: int | None = None,
    memory: int | None = None,
    one_thread: bool = True,
    until: Callable[[], bool] = lambda: False,
) -> Iterator[tuple[int, Outcome]]:
    """Each task's index and outcome as it ends."""
    with _pool(jobs, memory, one_thread) as pool:
        yield from _outcomes(pool, tasks, until)


def run_one(task: Task) -> Outcome:
    return dict(run_all([task]))[0]


@contextlib.contextmanager
def session(timeout: float) -> Iterator[Callable[..., Outcome]]:
    """Gives ``call(name, **arguments)``. One worker does all the calls, which saves its imports."""
    with _pool(1, None, one_thread=True, reuse=True) as pool:
        yield lambda name, **arguments: dict(_outcomes(pool, [Task(name, arguments, timeout)]))[0]
