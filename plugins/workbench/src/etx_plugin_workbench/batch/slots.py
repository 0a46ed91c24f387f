"""How many exports a Dask worker runs at once. Dask counts only threads, and does not see a child's memory."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

# What is set aside for one export, and the most that run together, as for local workers.
_BYTES_EACH, MOST = 4_000_000_000, 8


class Slots:
    """One worker's, shared by all batches that use it."""

    def __init__(self, threads: int, memory: int) -> None:
        self.count = max(1, min(threads, memory // _BYTES_EACH, MOST))
        self.share = memory // self.count
        self._free = threading.Semaphore(self.count)
        # Held while waiting, so that a job that needs every slot is not overtaken for ever.
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def one(self, seconds: float) -> Iterator[bool]:
        """Whether a slot came free in time."""
        is_taken = False
        if self._turn.acquire(timeout=seconds):
            is_taken = self._free.acquire(timeout=seconds)
            self._turn.release()
        try:
            yield is_taken
        finally:
            if is_taken:
                self._free.release()

    @contextlib.contextmanager
    def all(self) -> Iterator[None]:
        with self._turn:
            for _ in range(self.count):
                self._free.acquire()
        try:
            yield
        finally:
            self._free.release(self.count)
