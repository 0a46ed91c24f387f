"""Show which step is running, and keep the libraries' own output off the terminal meanwhile."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from etx.progress.display import Progress
from etx.registry import discovery


@contextlib.contextmanager
def working(debug: bool = False) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a step's name. The libraries' output is dropped, or with ``debug`` sent to stderr."""
    plain = debug or bool(discovery.listeners)  # Log lines would break the spinner.
    with _divert_output(debug) as terminal, Progress(terminal, plain=plain) as progress:
        yield progress


@contextlib.contextmanager
def _divert_output(debug: bool) -> Iterator[TextIO]:
    """Yield the real stderr, and divert the file descriptors, since native code does not use ``sys.stdout``."""
    _flush()
    saved = {number: os.dup(number) for number in (1, 2)}
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(2), "w", buffering=1, errors="replace") as terminal:
        for number in saved:
            os.dup2(saved[2] if debug else nowhere.fileno(), number)
        try:
            with contextlib.redirect_stdout(terminal if debug else nowhere):
                with contextlib.redirect_stderr(terminal if debug else nowhere):
                    yield terminal
        finally:
            _flush()
            for number, original in saved.items():
                os.dup2(original, number)
                os.close(original)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
