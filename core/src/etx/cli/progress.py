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
    """Yields a function that names the current step. With ``debug``, the libraries' output goes to stderr."""
    plain = debug or bool(discovery.listeners)  # Their lines would break the spinner.
    with _diverted(debug) as terminal, Progress(terminal, plain=plain) as progress:
        yield progress


@contextlib.contextmanager
def _diverted(debug: bool) -> Iterator[TextIO]:
    """Divert the file descriptors, because native code does not write through ``sys.stdout``."""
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
