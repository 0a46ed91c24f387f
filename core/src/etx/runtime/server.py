"""The child's side. It imports the runtime once, and forks a clean copy of itself for each use."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import select
import signal
import sys
from collections.abc import Callable, Sequence
from typing import IO, Any

from etx.errors import EtxError, RunError, boundary
from etx.spec.records import Runner

# Elsewhere the system's own libraries do not survive a fork, so a server is used once.
CAN_FORK = sys.platform == "linux"
_IDLE_SECONDS = 60

_current: list[Callable[[list[Any]], Sequence[Any]]] = []


def load(runner: Runner, program: bytes, method: str) -> None:
    _close()
    _current.append(runner.load(program, method))
    if hasattr(_current[0], "close"):
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def run(inputs: list[Any]) -> list[Any]:
    return list(_current[0](inputs))


def figures() -> dict[str, Any]:
    return dict(getattr(_current[0], "figures", {}))


def _close() -> None:
    while _current:
        with contextlib.suppress(EtxError), boundary("Closing the runner failed"):  # The results stand.
            getattr(_current.pop(), "close", lambda: None)()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Native code prints to standard output, which is the pipe.
    gc.set_threshold(200_000)  # The imports make millions of objects, and no garbage.
    with contextlib.suppress(ImportError, OSError):  # If it cannot be imported, the first request says so.
        import executorch.runtime  # noqa: F401
    with contextlib.suppress(EOFError):
        while True:
            settings = pickle.load(sys.stdin.buffer)
            worker = os.fork() if CAN_FORK else 0
            if not worker:
                try:
                    _work(settings, replies)
                finally:
                    _close()
                os._exit(0)
            _share_fate(worker)
            _send(pickle.dumps(None), replies)
            if not select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
                break
    os._exit(0)


def _work(settings: tuple[list[str], dict[str, str], str], replies: IO[bytes]) -> None:
    """Answer requests until one is None."""
    sys.path[:], variables, folder = settings
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    os.ftruncate(2, 0)  # The log, whose last line explains a crash.
    os.lseek(2, 0, os.SEEK_SET)
    _send(pickle.dumps(None), replies)
    while (request := pickle.load(sys.stdin.buffer)) is not None:
        try:
            with boundary("The runner failed", kind=RunError):
                function, arguments = pickle.loads(request)
                reply = pickle.dumps(function(*arguments))
        except EtxError as error:
            reply = pickle.dumps(error)
        _send(reply, replies)


def _share_fate(worker: int) -> None:
    """Wait for the worker. If it crashes, end in the same way, which is what the parent reports."""
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    if code:
        os._exit(code)


def _send(reply: bytes, replies: IO[bytes]) -> None:
    replies.write(reply)
    replies.flush()
