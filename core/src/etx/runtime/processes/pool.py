"""Run tasks in processes of their own, so that a crash, a hang or too much memory costs only one task."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import math
import os
import pkgutil
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import psutil

from etx.errors import EtxError, RunError
from etx.runtime.processes.process import Process, is_alive

_MAX_DEFAULT_JOBS = 8
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Task:
    """A task calls ``function``, which is named as ``module:function`` so that only the worker imports it.

    The arguments and the result must be picklable. The call runs in ``folder``, for at most ``timeout`` seconds.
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

    def has_ended(self) -> bool:
        if not self.reply.done():
            self.process.kill_orphans()
        return self.reply.done() or time.monotonic() > self.deadline


class WorkerPool:
    """A pool is a context manager for up to ``jobs`` processes. The default is one for each core, up to eight.

    ``memory`` limits their total memory in bytes, and defaults to most of what is free. ``variables`` are added to
    their environment. Each task gets a new process unless ``reuse`` is set. A process's first task gets
    ``startup_seconds`` more time, for its imports. The workers end when this process does, even if it is killed.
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
        self._jobs = jobs or min(cores, _MAX_DEFAULT_JOBS)
        self._memory = memory or int(psutil.virtual_memory().available * 0.85)
        self._variables, self._reuse, self._startup_seconds = variables, reuse, startup_seconds
        self._idle: list[Process] = []
        self._exits = contextlib.ExitStack()
        self._threads = self._exits.enter_context(concurrent.futures.ThreadPoolExecutor(self._jobs))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def run(self, tasks: Sequence[Task], until: Callable[[], bool] = lambda: False) -> Iterator[tuple[int, Any]]:
        """Yield each task's index and its result or ``EtxError`` as it ends. Once ``until()`` is true, drop the rest.

        A lost task gives a ``RunError`` with the code ``crashed``, ``killed``, ``timeout`` or ``out-of-memory``. Over
        the memory limit, the newest task is stopped and later runs alone. A task that is killed is retried once.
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
                ended = [index for index, item in running.items() if item.has_ended()]
                for index in ended:
                    result = self._finish(running.pop(index), tasks[index])
                    if isinstance(result, RunError) and result.code == "killed" and index not in retried:
                        retried.add(index)
                        waiting.append(index)
                    else:
                        yield index, result
                if not ended and sum(item.process.memory() for item in running.values()) > self._memory:
                    index, newest = running.popitem()
                    newest.process.stop()
                    if running:
                        alone.add(index)
                        waiting.append(index)
                    else:
                        cause = f"It needs more memory than the limit of {self._memory / 1e6:.0f} MB."
                        yield index, RunError(cause, "Raise the limit.", code="out-of-memory")
        finally:
            for item in running.values():
                item.process.stop()

    def _start(self, task: Task) -> _Running:
        if self._idle:
            process, allowed = self._idle.pop(), task.timeout
        else:
            remedy = "The model's code or a backend has a fault."
            process = Process("The process", remedy, ["Unexpected error"], variables=self._variables)
            allowed = task.timeout + self._startup_seconds
            self._exits.callback(process.stop)
        reply = self._threads.submit(process.call, _call, task, os.path.abspath(task.folder or "."), os.getpid())
        return _Running(process, reply, time.monotonic() + allowed)

    def _finish(self, item: _Running, task: Task) -> Any:
        if not item.reply.done():
            item.process.stop()
            cause = f"It hung, or needs more than {task.timeout:.0f} seconds."
            return RunError(cause, "Allow more time.", code="timeout")
        if self._reuse and not item.process.has_ended:
            self._idle.append(item.process)
        else:
            item.process.stop()
        error = item.reply.exception()
        return error if isinstance(error, EtxError) else item.reply.result()


def _call(task: Task, folder: str, parent: int) -> Any:
    _prepare_worker(parent)
    os.chdir(folder)
    return pkgutil.resolve_name(task.function)(*task.arguments)


@functools.cache
def _prepare_worker(parent: int) -> None:
    warnings.simplefilter("ignore")
    threading.Thread(target=_exit_with_parent, args=(psutil.Process(parent),), daemon=True).start()


def _exit_with_parent(parent: psutil.Process) -> None:
    while is_alive(parent):
        time.sleep(2 * _POLL_SECONDS)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
