"""Capture the runtime's log. Its bindings write the log to whatever ``sys.stderr`` is when they are called."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from etx._compat import executorch_compat


class _Tee:
    """This replaces ``sys.stderr`` while any thread listens. Everything that is written still reaches the stream."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.heard: dict[int, list[str]] = {}

    def write(self, text: str) -> int:
        self.heard.get(threading.get_ident(), []).append(text)
        return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


_lock = threading.Lock()


@contextlib.contextmanager
def listening() -> Iterator[list[str]]:
    """Collect what this thread writes to stderr. ``redirect_stderr`` would restore the wrong stream across threads."""
    with _lock:
        tee: Any = sys.stderr if isinstance(sys.stderr, _Tee) else _Tee(sys.stderr)
        heard = tee.heard[threading.get_ident()] = list[str]()
        sys.stderr = tee
    try:
        yield heard
    finally:
        with _lock:
            del tee.heard[threading.get_ident()]
            if not tee.heard and sys.stderr is tee:
                sys.stderr = tee.stream


def reason(heard: Sequence[str]) -> str:
    """Return the log's first two lines. The first has the cause, and the second often the operator or backend."""
    return "; ".join(line.strip().rstrip(".")[:200] for line in executorch_compat.runtime_log_lines("".join(heard))[:2])
