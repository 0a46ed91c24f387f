"""Run jobs in worker processes, so that a crash or a hang costs only its own job."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# The name of a function in checks.py, and its arguments.
Job = tuple[Any, ...]

_START = "import sys; sys.path[:] = sys.argv[1:]; from etx_plugin_devkit.conformance.worker import serve; serve()"
# A new worker imports torch and the backend, which is no case's fault.
_STARTUP_SECONDS = 45
_MOST_WORKERS = 4


@dataclass(frozen=True)
class Crash:
    reason: str


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={"OMP_NUM_THREADS": "1", **os.environ},
            start_new_session=True,
        )
        self.replies: Any = self._process.stdout
        self.index = -1
        self.deadline = 0.0

    def give(self, index: int, job: Job, timeout: float) -> None:
        self.deadline = time.monotonic() + timeout + (_STARTUP_SECONDS if self.index < 0 else 0)
        self.index = index
        with contextlib.suppress(BrokenPipeError):  # Reading its reply says so.
            self._process.stdin.write(json.dumps(job).encode() + b"\n")
            self._process.stdin.flush()

    def reply(self) -> Any:
        line = self.replies.readline()
        if line.endswith(b"\n"):
            reply = json.loads(line)
            return Crash(reply["error"]) if "error" in reply else reply["result"]
        code = self._process.wait()
        self._log.seek(0)
        last = "".join(self._log.read().decode(errors="replace").strip().splitlines()[-1:])[:200]
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return Crash(f"The process died ({how}). {last}".strip())

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        """An interrupt first, on which an export stops its own children."""
        self._process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(8)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for stream in (self._process.stdin, self.replies, self._log):
            with contextlib.suppress(OSError):
                stream.close()


def run(jobs: Sequence[Job], timeout: float, progress: Callable[[int, int], None]) -> list[Any]:
    """Each job's result, or a ``Crash``."""
    waiting, results = collections.deque(enumerate(jobs)), {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    busy: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < min(cores, _MOST_WORKERS):
                busy.append(_Worker())
                busy[-1].give(*waiting.popleft(), timeout)
            ready = _answering(busy)
            for worker in [worker for worker in busy if worker in ready or worker.deadline <= time.monotonic()]:
                hung = worker not in ready
                results[worker.index] = Crash(f"It hung for {timeout:g} seconds.") if hung else worker.reply()
                progress(len(results), len(jobs))
                if waiting and worker.is_alive and not hung:
                    worker.give(*waiting.popleft(), timeout)
                else:
                    worker.stop()
                    busy.remove(worker)
    finally:
        for worker in busy:
            worker.stop()
    return [results[index] for index in range(len(jobs))]


def _answering(workers: Sequence[_Worker]) -> list[_Worker]:
    with selectors.DefaultSelector() as selector:
        for worker in workers:
            selector.register(worker.replies, selectors.EVENT_READ, worker)
        return [key.data for key, _ in selector.select(min(worker.deadline for worker in workers) - time.monotonic())]
