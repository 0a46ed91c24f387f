"""A ``Child`` calls these functions in the runner's process, which imports the runtime once for many uses."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from etx.errors import EtxError, RunError, boundary
from etx.runtime import runners
from etx.runtime.processes import channel
from etx.runtime.processes.process import CAN_FORK
from etx.spec.records import Runner

_IDLE_SECONDS = 60

_loaded_methods: list[Callable[[list[Any]], Sequence[Any]]] = []


def load(runner: Runner, program: bytes, method: str, after: Sequence[str]) -> None:
    _close()
    _keep(runners.load_all(runner, program, [*after, method], False) if after else [runner.load(program, method)])
    _loaded_methods.reverse()


def load_all(runner: Runner, program: bytes, methods: Sequence[str], shares_state: bool) -> None:
    _close()
    _keep(runners.load_all(runner, program, methods, shares_state))


def _keep(functions: Iterable[Callable[[list[Any]], Sequence[Any]]]) -> None:
    for function in functions:
        _loaded_methods.append(function)
        if hasattr(function, "close"):
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # Being stopped then runs the cleanups.


def run(inputs: list[Any]) -> list[Any]:
    return list(_loaded_methods[0](inputs))


def play(sequence: Any, signatures: Mapping[str, Any]) -> list[Any]:
    """Run a sequence of calls on the methods that ``load_all`` has loaded."""
    methods = dict(zip(signatures, _loaded_methods, strict=True))

    def call(bound: Any, inputs: list[Any]) -> list[Any]:
        try:
            return signatures[bound.method].run(methods[bound.method], inputs)
        except RunError as error:
            raise RunError(f"On {bound.label}: {error.cause}", error.remedy, code=error.code) from error

    return list(sequence.play(call))


def figures() -> dict[str, Any]:
    return dict(getattr(_loaded_methods[0], "figures", {}))


def _close() -> None:
    while _loaded_methods:
        with contextlib.suppress(EtxError), boundary("Closing the runner failed"):  # The results are still valid.
            getattr(_loaded_methods.pop(), "close", lambda: None)()


def begin(import_path: list[str], variables: Mapping[str, str | None], folder: str) -> None:
    """Start one use of the server with the caller's import path, variables and folder. None removes a variable.

    If it can, the server forks a worker, which answers this call and the later ones. The server waits for the worker,
    and its own return from this function is then the reply to the call of ``end``.
    """
    if CAN_FORK:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(0)
        if worker := os.fork():
            _wait_for_worker(worker)
            signal.alarm(_IDLE_SECONDS)  # This ends a server that is not used again.
            return
    channel.cleanups.callback(_close)
    sys.path[:] = import_path
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    os.chdir(folder)


def end() -> None:
    """Close the loaded methods, and end the worker."""
    _close()
    os._exit(0)


def _wait_for_worker(worker: int) -> None:
    """Wait for the worker. If it crashes, end in the same way, because the parent sees only the server's status."""
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    if code:
        os._exit(code)
