"""Run tasks in processes of their own, so that a crash, a hang or too much memory costs only one."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

# What a task returned, or the status, reason, remedy and exit code of its failure.
Outcome = dict[str, Any]

_START = "import sys; sys.path[:] = sys.argv[2:]; from etx_plugin_workbench.tasks import serve; serve(sys.argv[1])"
_POLL_SECONDS, _DYING_SECONDS = 0.05, 5
_MOST_BY_DEFAULT = 8
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Task:
    """A function of ``tasks.py`` and its arguments, which are JSON values. It runs in ``folder``."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = float("inf")
    folder: str | None = None


def failure(reason: str, remedy: str = "", exit_code: int = 1, **more: Any) -> Outcome:
    status = "unavailable" if exit_code == 4 else "failed"
    return {"status": status, "reason": reason, "remedy": remedy, "exit_code": exit_code, **more}


class Worker(contextlib.AbstractContextManager["Worker"]):
    """One process, which does one task at a time."""

    def __init__(self, folder: str | None = None, one_thread: bool = True) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="etx-", ignore_cleanup_errors=True)
        self._reply, self._log = Path(self._scratch.name, "reply"), Path(self._scratch.name, "log")
        # Threads that spin as they wait would take the cores of the other workers.
        variables = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, **dict.fromkeys(_THREADS if one_thread else (), "1")}
        with self._log.open("wb") as log:
            self._process = psutil.Popen(
                [sys.executable, "-c", _START, self._reply, *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=variables,
                start_new_session=True,
            )
        self._timeout, self._started = 0.0, 0.0

    def __exit__(self, *_: object) -> None:
        self.stop()

    def give(self, task: Task) -> None:
        self._timeout, self._started = task.timeout, time.monotonic()
        with contextlib.suppress(OSError):  # If it has died, poll says so.
            self._process.stdin.write(json.dumps([task.name, task.arguments]).encode() + b"\n")
            self._process.stdin.flush()

    def poll(self) -> Outcome | None:
        """After an outcome with ``died``, the worker is of no more use."""
        code = self._process.poll()
        if self._reply.exists():
            outcome = json.loads(self._reply.read_bytes())
            self._reply.unlink()
            return outcome
        if code is not None:
            how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2][:200]
            return failure(f"The process died ({how}). {last}".strip(), died=how)
        if time.monotonic() - self._started > self._timeout:
            return failure(f"It did not finish in {self._timeout:.0f} seconds.", "Allow more time.", died="timeout")
        return None

    def call(self, task: Task) -> Outcome:
        self.give(task)
        while (outcome := self.poll()) is None:
            time.sleep(_POLL_SECONDS)
        return outcome

    def _family(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.Error:
            return []

    def memory(self) -> int:
        """Without the libraries' own pages, which every process shares."""
        total = 0
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                info = process.memory_info()
                total += info.rss - getattr(info, "shared", 0)
        return total

    def stop(self) -> None:
        family, deadline = self._family(), time.monotonic() + _DYING_SECONDS
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
        for process in family[1:]:  # They hold their memory until they are gone. An orphan may stay a zombie.
            with contextlib.suppress(psutil.Error):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._scratch.cleanup()


class Session(contextlib.ExitStack):
    """One worker for many tasks, which saves its imports, and a new one whenever it dies."""

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._timeout = timeout
        self._worker: Worker | None = None

    def call(self, name: str, **arguments: Any) -> Outcome:
        self._worker = self._worker or self.enter_context(Worker())
        outcome = self._worker.call(Task(name, arguments, self._timeout))
        if "died" in outcome:
            self.close()
            self._worker = None
        return outcome


def run_one(task: Task, one_thread: bool = True) -> Outcome:
    with Worker(task.folder, one_thread) as worker:
        return worker.call(task)


def run_all(
    tasks: Sequence[Task],
    jobs: int | None = None,
    memory: int | None = None,
    one_thread: bool = True,
    is_wanted: Callable[[], bool] = lambda: True,
) -> Iterator[tuple[int, Outcome]]:
    """Each task's index and outcome as it ends, until ``is_wanted`` says no.

    Over the memory limit, the newest task is stopped, and later runs alone. One that somebody killed runs once more.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    jobs, limit = jobs or min(cores, _MOST_BY_DEFAULT), memory or int(psutil.virtual_memory().available * 0.85)
    waiting, alone, retried = list(range(len(tasks))), set[int](), set[int]()
    running: dict[int, Worker] = {}
    try:
        while (waiting or running) and is_wanted():
            while waiting and len(running) < jobs and not (running and alone & {waiting[0], *running}):
                index = waiting.pop(0)
                running[index] = Worker(tasks[index].folder, one_thread)
                running[index].give(tasks[index])
            time.sleep(2 * _POLL_SECONDS)
            ended = {index: outcome for index, worker in running.items() if (outcome := worker.poll()) is not None}
            if not ended and sum(worker.memory() for worker in running.values()) > limit:
                if len(running) > 1:
                    newest, worker = running.popitem()
                    worker.stop()
                    alone.add(newest)
                    waiting.append(newest)
                else:
                    reason = f"It needs more memory than the limit of {limit / 1e6:.0f} MB."
                    ended = dict.fromkeys(running, failure(reason, "Raise the limit.", died="memory"))
            for index, outcome in ended.items():
                running.pop(index).stop()
                if outcome.get("died") in ("SIGKILL", "SIGTERM") and index not in retried:
                    retried.add(index)
                    waiting.append(index)
                else:
                    yield index, outcome
    finally:
        for worker in running.values():
            worker.stop()
