"""A forked copy of this process, with as much of ``subprocess.Popen`` as ``Process`` needs."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import IO

import torch


class Fork:
    def __init__(self, main: Callable[[], None], log: IO[bytes]) -> None:
        requests, replies = os.pipe(), os.pipe()
        self.returncode: int | None = None
        self.pid = os.fork()
        if not self.pid:
            try:
                _detach(requests[0], replies[1], log.fileno())
                main()
            except BaseException:  # noqa: BLE001 (the process boundary)
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(requests[0])
        os.close(replies[1])
        self.stdin, self.stdout = os.fdopen(requests[1], "wb"), os.fdopen(replies[0], "rb")

    def wait(self) -> int:
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode


def _detach(*streams: int) -> None:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    # The parent's pipes and locks are let go of. Their numbers stay taken, because objects still refer to them.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/proc/self/fd")):
        if number >= len(streams):
            os.dup2(nowhere, number)
    sys.stdin = os.fdopen(0)
    sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, errors="replace")
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
