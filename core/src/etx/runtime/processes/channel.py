"""The child's side: its pipes to the parent."""

from __future__ import annotations

import gc
import os
import pickle
from typing import Any

from etx.errors import EtxError, RunError, boundary


class Channel:
    """It takes over standard input and output, to which native code would otherwise print."""

    def __init__(self) -> None:
        self.requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        gc.set_threshold(200_000)  # The imports make millions of objects, and no garbage.

    def receive(self) -> Any:
        return pickle.load(self.requests)

    def send(self, reply: bytes) -> None:
        self._replies.write(reply)
        self._replies.flush()

    def answer(self, failure: str) -> None:
        """Each request is a pickled function with its arguments, until one is None. A reply is a result or an error."""
        while (request := self.receive()) is not None:
            os.ftruncate(2, 0)  # The log, whose last line explains a crash.
            os.lseek(2, 0, os.SEEK_SET)
            try:
                with boundary(failure, kind=RunError):
                    function, arguments = pickle.loads(request)
                    del request  # It may be a second copy of a large program.
                    reply = pickle.dumps(function(*arguments))
            except EtxError as error:
                reply = pickle.dumps(error)
            self.send(reply)
