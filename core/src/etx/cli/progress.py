"""Show which step is running, and keep the libraries' own output off the terminal meanwhile."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from etx.registry import discovery

# Where stderr is a log and not a terminal, only a step that lasts this long gets a line.
_LONG_STEP_SECONDS = 3.0


@contextlib.contextmanager
def working(debug: bool = False) -> Iterator[Callable[[str], None]]:
    """Yields a function that names the current step. With ``debug``, the libraries' output goes to stderr."""
    with _diverted(debug) as terminal:
        if terminal.isatty() and not debug and not discovery.listeners:  # Their lines would break the spinner.
            from rich.console import Console
            from rich.live import Live
            from rich.spinner import Spinner
            from rich.text import Text

            spinner = Spinner("dots")
            with Live(
                spinner, console=Console(file=terminal), transient=True, redirect_stdout=False, redirect_stderr=False
            ):
                yield lambda step: spinner.update(text=Text(step))
        else:
            with _logged(terminal) as report:
                yield report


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


@contextlib.contextmanager
def _logged(terminal: TextIO) -> Iterator[Callable[[str], None]]:
    current, started = "", time.monotonic()
    done = threading.Event()

    def report(step: str) -> None:
        nonlocal current, started
        step = step.partition(",")[0]  # Without the count of samples.
        if step != current:
            current, started = step, time.monotonic()

    def watch() -> None:
        shown = ""
        while not done.wait(0.25):
            if current != shown and time.monotonic() - started > _LONG_STEP_SECONDS:
                shown = current
                print(f"{shown}...", file=terminal)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield report
    finally:
        done.set()
        thread.join()
