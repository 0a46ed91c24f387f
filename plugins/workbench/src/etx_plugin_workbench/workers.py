"""Run the functions of ``tasks.py`` in worker processes, and give every ending as an outcome."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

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


class Pool:
    """A context manager. With ``reuse``, a worker goes on to further tasks, which saves its imports."""

    def __init__(
        self, jobs: int | None = None, memory: int | None = None, one_thread: bool = True, reuse: bool = False
    ) -> None:
        # Threads that spin as they wait would take the cores of the other workers.
        variables = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}
        variables |= dict.fromkeys(_THREADS if one_thread else (), "1")
        self._pool = etx.WorkerPool(jobs, memory=memory, variables=variables, reuse=reuse)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._pool.__exit__(*details)

    def run(
        self, tasks: Sequence[Task], title: str = "", until: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[int, Outcome]]:
        """Each task's index and outcome as it ends. With a ``title``, stderr shows how far they have come."""
        if not title:
            yield from self._outcomes(tasks, [None] * len(tasks), until)
            return
        with tempfile.TemporaryDirectory(prefix="etx-") as folder, etx.Progress(sys.stderr) as progress:
            unfinished = {index: Path(folder, str(index)) for index in range(len(tasks))}

            def show_and_ask() -> bool:
                steps = [path.read_text(encoding="utf-8") for path in unfinished.values() if path.exists()]
                progress.advance(title, len(tasks) - len(unfinished), len(tasks), "; ".join(steps))
                return until()

            for index, outcome in self._outcomes(tasks, list(unfinished.values()), show_and_ask):
                del unfinished[index]
                progress("")  # The caller may print.
                yield index, outcome

    def _outcomes(
        self, tasks: Sequence[Task], step_files: Sequence[Path | None], until: Callable[[], bool]
    ) -> Iterator[tuple[int, Outcome]]:
        calls = [
            etx.Task(f"{__package__}.tasks:run", (task.name, task.arguments, path), task.timeout, task.folder)
            for task, path in zip(tasks, step_files, strict=True)
        ]
        for index, result in self._pool.run(calls, until):
            yield index, failure(result) if isinstance(result, etx.EtxError) else result


def run_all(
    tasks: Sequence[Task], jobs: int | None = None, memory: int | None = None, title: str = ""
) -> Iterator[tuple[int, Outcome]]:
    """As ``Pool.run``, each task in a new process with one thread."""
    with Pool(jobs, memory) as pool:
        yield from pool.run(tasks, title)


def run_one(task: Task) -> Outcome:
    return dict(run_all([task]))[0]


@contextlib.contextmanager
def session(timeout: float) -> Iterator[Callable[..., Outcome]]:
    """Gives ``call(name, **arguments)``. One worker does all the calls, which saves its imports."""
    with Pool(1, reuse=True) as pool:
        yield lambda name, **arguments: dict(pool.run([Task(name, arguments, timeout)]))[0]
