"""The runner's process. It imports the runtime once, and forks a clean copy of itself for each use where it can."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from etx.errors import EtxError, RunError, boundary
from etx.runtime import runners
from etx.runtime.processes.channel import Channel
from etx.runtime.processes.process import CAN_FORK
from etx.spec.records import Runner

_IDLE_SECONDS = 60

_current: list[Callable[[list[Any]], Sequence[Any]]] = []


def load(runner: Runner, program: bytes, method: str, after: Sequence[str]) -> None:
    _close()
    _keep(runners.load_all(runner, program, [*after, method], False) if after else [runner.load(program, method)])
    _current.reverse()


def load_all(runner: Runner, program: bytes, methods: Sequence[str], shares_state: bool) -> None:
    _close()
    _keep(runners.load_all(runner, program, methods, shares_state))


def _keep(functions: Iterable[Callable[[list[Any]], Sequence[Any]]]) -> None:
    for function in functions:
        _current.append(function)
        if hasattr(function, "close"):
            signal.signal(signal.SIGTERM, signal.default_int_handler)


def run(inputs: list[Any]) -> list[Any]:
    return list(_current[0](inputs))


def play(sequence: Any, signatures: Mapping[str, Any]) -> list[Any]:
    """On the methods of ``load_all``."""
    methods = dict(zip(signatures, _current, strict=True))

    def call(bound: Any, inputs: list[Any]) -> list[Any]:
        try:
            return signatures[bound.method].run(methods[bound.method], inputs)
        except RunError as error:
            raise RunError(f"On {bound.label}: {error.cause}", error.remedy, code=error.code) from error

    return list(sequence.play(call))


def figures() -> dict[str, Any]:
    return dict(getattr(_current[0], "figures", {}))


def _close() -> None:
    while _current:
        with contextlib.suppress(EtxError), boundary("Closing the runner failed"):  # The results stand.
            getattr(_current.pop(), "close", lambda: None)()


def serve() -> None:
    channel = Channel()
    with contextlib.suppress(ImportError, OSError):  # If it cannot be imported, the first request says so.
        import executorch.runtime  # noqa: F401
    with contextlib.suppress(EOFError):
        while True:
            settings = channel.receive()
            worker = os.fork() if CAN_FORK else 0
            if not worker:
                try:
                    _work(settings, channel)
                finally:
                    _close()
                os._exit(0)
            _share_fate(worker)
            channel.send(pickle.dumps(None))
            if not select.select([channel.requests], [], [], _IDLE_SECONDS)[0]:
                break
    os._exit(0)


def _work(settings: tuple[list[str], dict[str, str | None], str], channel: Channel) -> None:
    sys.path[:], changes, folder = settings
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    os.chdir(folder)
    channel.send(pickle.dumps(None))
    channel.answer("The runner failed")


def _share_fate(worker: int) -> None:
    """Wait for the worker. If it crashes, end in the same way, which is what the parent reports."""
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    if code:
        os._exit(code)
