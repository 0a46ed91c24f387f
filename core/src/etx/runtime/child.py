"""Run a runner in a child process, so that a native crash becomes an error message."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import IO, Any, Self, cast

from etx.errors import EtxError, RunError, boundary
from etx.runtime import server
from etx.runtime.fork import Fork
from etx.spec.records import Runner

# The child takes this process's import path before it imports anything, so it finds the same plugins.
_START = "import sys; sys.path[:] = sys.argv[1:]; from etx.runtime.server import serve; serve()"
_GRACE_SECONDS = 5


class _Server:
    """A fresh interpreter or a fork of this one, and the pipes to it."""

    def __init__(self, fork: bool = False) -> None:
        self.started_with = _start_settings()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        self._process: Any = (
            Fork(server.serve, self._log)
            if fork and server.CAN_FORK
            else subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                # A group of its own, so that whatever a runner starts is stopped with it.
                start_new_session=True,
            )
        )
        self._pipes = cast("tuple[IO[bytes], IO[bytes]]", (self._process.stdin, self._process.stdout))

    def ask(self, request: Any) -> Any:
        try:
            pickle.dump(request, self._pipes[0])
            self._pipes[0].flush()
            return pickle.load(self._pipes[1])
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._crash() from None

    def stop(self) -> None:
        if self._process.returncode is None and sys.platform != "win32":
            self._signal_group(signal.SIGTERM)
            # The pipe ends when the last process has gone, so a runner that is cleaning up gets a moment.
            deadline, pipe = time.monotonic() + _GRACE_SECONDS, self._pipes[1].fileno()
            while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0] and os.read(pipe, 1 << 16):
                pass
            self._signal_group(signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        for stream in (*self._pipes, self._log):
            with contextlib.suppress(OSError):
                stream.close()

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _crash(self) -> RunError:
        code = self._process.wait()
        if sys.platform != "win32":
            self._signal_group(signal.SIGKILL)
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        last = f" Its last words: {lines[-1].strip()[:300]}" if lines else ""
        return RunError(f"The runtime crashed ({how}).{last}", "The program is damaged, or a backend has a fault.")


def _start_settings() -> tuple[Any, ...]:
    """What cannot be changed in a server that is running."""
    variables = {key: value for key, value in os.environ.items() if key.startswith(("LD_", "PYTHON", "OMP_"))}
    return os.getpid(), variables


# Importing the runtime takes seconds, so a process that exports again and again keeps its server for a while.
_idle: list[_Server] = []
_uses = itertools.count()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        if (kept := _idle.pop()).started_with[0] == os.getpid():
            kept.stop()


class Child:
    """A process that has run nothing yet. It starts at once, so its imports overlap with the caller's work.

    A caller that has imported ExecuTorch and done nothing else may have it forked, which saves importing it again.
    """

    def __init__(self, fork: bool = False) -> None:
        self._reused = bool(_idle) and _idle[0].started_with == _start_settings()
        if not self._reused:
            _stop_idle()
        self._server = _idle.pop() if self._reused else _Server(fork)
        self._begun = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        keep = False
        try:
            # Any other exception may have come in the middle of a message.
            if kind is None or issubclass(kind, EtxError | AssertionError):
                with contextlib.suppress(RunError, ValueError):
                    is_ready = not self._begun or self._server.ask(None) is None
                    keep = is_ready and server.CAN_FORK and next(_uses) > 0
        finally:
            if keep:
                _idle.append(self._server)
            else:
                self._server.stop()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """``function(*arguments)``, computed in the child."""
        with boundary("The runner cannot be sent to a child process", "Its load must be a module-level function."):
            request = pickle.dumps((function, arguments))
        if not self._begun:
            self._begin()
        result = self._server.ask(request)
        if isinstance(result, EtxError):
            raise result
        return result

    def load(self, runner: Runner, program: bytes, method: str) -> Callable[[list[Any]], Sequence[Any]]:
        """Load a method in the child, in place of the one before."""
        self.call(server.load, runner, program, method)
        return lambda inputs: self.call(server.run, inputs)

    def figures(self) -> dict[str, Any]:
        """What the loaded method has measured."""
        return self.call(server.figures)

    def _begin(self) -> None:
        settings = (list(sys.path), dict(os.environ), os.getcwd())
        self._begun = True
        try:
            self._server.ask(settings)
        except RunError:
            if not self._reused:
                raise
            self._server.stop()  # It had left, after waiting too long.
            self._server = _Server()
            self._server.ask(settings)
