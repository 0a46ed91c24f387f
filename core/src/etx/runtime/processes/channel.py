"""This is the child's side of a ``Process``. It reads calls from stdin, and writes their results to stdout."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import signal
import sys
import traceback
from typing import NoReturn

from etx.errors import EtxError, RunError, boundary

# These callbacks run when the parent closes the pipe or interrupts a call.
cleanups = contextlib.ExitStack()


def serve(failure: str, *preload: str) -> NoReturn:
    """Import the modules in ``preload``, and then answer calls until the parent closes the pipe.

    An ``EtxError`` is sent back as it is. Any other exception becomes a ``RunError`` that starts with ``failure``.
    """
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Native code would otherwise print into the replies.
    gc.set_threshold(200_000)  # The imports make millions of objects, and no garbage.
    for module in preload:
        with contextlib.suppress(ImportError, OSError):  # The first call that needs the module reports this.
            importlib.import_module(module)
    with cleanups:
        while requests.peek(1):
            request = pickle.load(requests)
            os.ftruncate(2, 0)  # Only what this call logs may be quoted after a crash.
            os.lseek(2, 0, os.SEEK_SET)
            try:
                with boundary(failure, kind=RunError):
                    function, arguments = pickle.loads(request)
                    del request  # It may be a second copy of a large program.
                    reply = pickle.dumps(function(*arguments))
            except EtxError as error:
                reply = pickle.dumps(error)
            replies.write(reply)
            replies.flush()
    os._exit(0)


def serve_in_fork(streams: tuple[int, ...], *arguments: str) -> NoReturn:
    """Reset a forked process so that it is like a new one with these standard ``streams``, and then ``serve``."""
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Release the parent's pipes and locks. Their descriptors stay in use, because objects still refer to them.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for number in sorted(map(int, os.listdir("/proc/self/fd"))):
            os.dup2(streams[number] if number < len(streams) else nowhere, number)
        sys.stdin = os.fdopen(0)
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, errors="replace")
        importlib.import_module("torch").set_num_threads(1)  # A pool of threads does not survive a fork.
        serve(*arguments)
    except BaseException:  # noqa: BLE001 (the process boundary)
        traceback.print_exc()
    finally:
        os._exit(1)
