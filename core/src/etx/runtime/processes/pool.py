"""Run tasks in processes of their own, so that a crash, a hang or too much memory costs only one."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import math
import os
import pickle
import pkgutil
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import psutil

from etx.errors import RunError
from etx.runtime.processes.channel import Channel
from etx.runtime.processes.process import Process, is_alive

_MOST_BY_DEFAULT = 8
_POLL_SECONDS = 0.1
_PARENT = "ETX_POOL_PARENT"


@dataclass(frozen=True)
class Task:
    """A call of ``function``, which is named as ``module:function`` so that only the worker imports it.

    The arguments and the result must be picklable. It runs in ``folder``, for at most ``timeout`` seconds.
    """

    function: str
    arguments: Sequence[Any] = ()
    timeout: float = math.inf
    folder: str | None = None


@dataclass(frozen=True)
class _Running:
    process: Process
    reply: concurrent.futures.Future[Any]
    deadline: float


class WorkerPool:
    """A context manager for up to ``jobs`` processes; by default one for each core, up to eight.

    ``memory`` is the limit in bytes for all of them, by default most of what is free. ``variables`` are added to their
    environment. Each task gets a new process, unless ``reuse``. A process's first task gets ``startup_seconds`` more,
    for its imports. Workers end when this process does, even if it is killed.
    """

    def __init__(
        self,
        jobs: int | None = None,
        *,
        memory: int | None = None,
        variables: Mapping[str, str] | None = None,
        reuse: bool = False,
        startup_seconds: float = 0,
    ) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._jobs = jobs or min(cores, _MOST_BY_DEFAULT)
        self._memory = memory or int(psutil.virtual_memory().available * 0.85)
        self._variables = {**(variables or {}), _PARENT: str(os.getpid())}
        self._reuse, self._startup_seconds = reuse, startup_seconds
        self._processes: list[Process] = []
        self._idle: list[Process] = []
        self._readers = concurrent.futures.ThreadPoolExecutor(self._jobs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in list(self._processes):
            self._stop(process)
        self._readers.shutdown()

    def run(self, tasks: Sequence[Task], until: Callable[[], bool] = lambda: False) -> Iterator[tuple[int, Any]]:
        """Each task's index with its result or its ``EtxError``, as it ends. When ``until()``, the rest is dropped.

        A lost task has a ``RunError`` with the code ``crashed``, ``killed``, ``timeout`` or ``out-of-memory``. Over the
        memory limit, the newest task is stopped, and later runs alone. One that somebody killed runs once more.
        """
        waiting, alone, retried = collections.deque(range(len(tasks))), set[int](), set[int]()
        running: dict[int, _Running] = {}
        try:
            while (waiting or running) and not until():
                while waiting and len(running) < self._jobs and not (running and alone & {waiting[0], *running}):
                    index = waiting.popleft()
                    running[index] = self._start(tasks[index])
                replies = [item.reply for item in running.values()]
                concurrent.futures.wait(replies, _POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
                ended = [index for index, item in running.items() if _has_ended(item)]
                for index in ended:
                    result = self._finish(running.pop(index), tasks[index])
                    if isinstance(result, RunError) and result.code == "killed" and index not in retried:
                        retried.add(index)
                        waiting.append(index)
                    else:
                        yield index, result
                if not ended and sum(item.process.memory() for item in running.values()) > self._memory:
                    index, newest = running.popitem()
                    self._stop(newest.process)
                    if running:
                        alone.add(index)
                        waiting.append(index)
                    else:
                        cause = f"It needs more memory than the limit of {self._memory / 1e6:.0f} MB."
                        yield index, RunError(cause, "Raise the limit.", code="out-of-memory")
        finally:
            for item in running.values():
                self._stop(item.process)

    def _start(self, task: Task) -> _Running:
        request = pickle.dumps((_call, (task, os.path.abspath(task.folder or "."))))
        allowed = task.timeout + (0 if self._idle else self._startup_seconds)
        if not self._idle:
            remedy = "The model's code or a backend has a fault."
            self._processes.append(Process(f"{__name__}:serve", "The process", remedy, variables=self._variables))
        process = self._idle.pop() if self._idle else self._processes[-1]
        return _Running(process, self._readers.submit(process.ask, request), time.monotonic() + allowed)

    def _finish(self, item: _Running, task: Task) -> Any:
        if not item.reply.done():
            self._stop(item.process)
            cause = f"It hung, or needs more than {task.timeout:.0f} seconds."
            return RunError(cause, "Allow more time.", code="timeout")
        crash = item.reply.exception()
        if self._reuse and not crash:
            self._idle.append(item.process)
        else:
            self._stop(item.process)
        return crash if isinstance(crash, RunError) else item.reply.result()

    def _stop(self, process: Process) -> None:
        if process in self._processes:
            process.stop()
            self._processes.remove(process)


def _has_ended(item: _Running) -> bool:
    if not item.reply.done():
        item.process.kill_orphans()
    return item.reply.done() or time.monotonic() > item.deadline


def serve() -> None:
    """A worker's ``main``."""
    channel = Channel()
    warnings.simplefilter("ignore")
    threading.Thread(target=_end_with, args=(psutil.Process(int(os.environ.pop(_PARENT))),), daemon=True).start()
    with contextlib.suppress(EOFError):
        channel.answer("Unexpected error")


def _call(task: Task, folder: str) -> Any:
    os.chdir(folder)
    return pkgutil.resolve_name(task.function)(*task.arguments)


def _end_with(parent: psutil.Process) -> None:
    while is_alive(parent):
        time.sleep(2 * _POLL_SECONDS)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
