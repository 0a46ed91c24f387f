"""Run a runner in a child process, so that a native crash becomes an error message."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from etx.errors import EtxError, RunError
from etx.runtime import server
from etx.runtime.processes.process import CAN_FORK, Process
from etx.spec.records import Runner

if TYPE_CHECKING:
    from etx.data.sequences import CallSequence, Outputs
    from etx.program.signature import Signature

# A player runs a sequence, and returns the outputs of each call.
Player = Callable[["CallSequence"], list["Outputs"]]


class _Server(Process):
    def __init__(self, fork: bool = False) -> None:
        self.started_with = _start_settings()
        self._variables = dict(os.environ)
        remedy = "The program is damaged, or a backend has a fault."
        super().__init__("The runtime", remedy, ["The runner failed", server.__name__, "executorch.runtime"], fork)

    def begin(self) -> None:
        """Start a use of the server. Only changed variables are sent, so that it keeps those that its imports set."""
        changed = {name for name, _ in self._variables.items() ^ os.environ.items()}
        self.call(server.begin, sys.path, {name: os.environ.get(name) for name in changed}, os.getcwd())


def _start_settings() -> tuple[Any, ...]:
    """Return the settings that cannot be changed once a server is running."""
    variables = {key: value for key, value in os.environ.items() if key.startswith(("LD_", "PYTHON", "OMP_"))}
    return os.getpid(), variables


# Importing the runtime takes seconds, so a process that exports repeatedly keeps its server for a while.
_idle: list[_Server] = []
_idle_lock = threading.Lock()
_uses = itertools.count()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        if (kept := _idle.pop()).started_with[0] == os.getpid():
            kept.stop()


class Child:
    """A child is a fresh process for running programs. It starts at once, so its imports overlap the caller's work.

    A caller that has imported ExecuTorch and done nothing else may set ``fork``, which saves importing it again.
    ``keep`` says that another child will be needed soon, so the server should stay.
    """

    def __init__(self, fork: bool = False, keep: bool = False) -> None:
        with _idle_lock:
            self._reused = bool(_idle) and _idle[-1].started_with == _start_settings()
            if not self._reused:
                _stop_idle()
            self._server = _idle.pop() if self._reused else _Server(fork)
        self._begun, self._keep = False, keep

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        keep = False
        try:
            # Any other exception may have come in the middle of a message.
            if kind is None or issubclass(kind, EtxError | AssertionError):
                with contextlib.suppress(RunError, ValueError):
                    is_ready = not self._begun or self._server.call(server.end) is None
                    keep = is_ready and CAN_FORK and (next(_uses) > 0 or self._keep)
        finally:
            if keep:
                _idle.append(self._server)
            else:
                self._server.stop()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return ``function(*arguments)``, computed in the child."""
        if not self._begun:
            self._begin()
        return self._server.call(function, *arguments)

    def load(
        self, runner: Runner, program: bytes, method: str, after: Sequence[str] = ()
    ) -> Callable[[list[Any]], Sequence[Any]]:
        """Load a method in the child, replacing the previous one. The methods in ``after`` are loaded first."""
        self.call(server.load, runner, program, method, after)
        return lambda inputs: self.call(server.run, inputs)

    def load_all(self, runner: Runner, program: bytes, signatures: Mapping[str, Signature], together: bool) -> Player:
        """Load every method, ``together`` if they share state. The player runs a whole sequence in one call."""
        self.call(server.load_all, runner, program, list(signatures), together)
        return lambda sequence: self.call(server.play, sequence.without_expected(), signatures)

    def figures(self) -> dict[str, Any]:
        """Return the figures, such as timings, that the loaded method has measured."""
        return self.call(server.figures)

    def _begin(self) -> None:
        self._begun = True
        try:
            self._server.begin()
        except RunError:
            if not self._reused:
                raise
            self._server.stop()  # The server had ended, after being idle too long.
            self._server = _Server()
            self._server.begin()
