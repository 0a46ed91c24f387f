"""``etx.Progress`` shows the step that is running."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Self, TextIO

from etx.progress import screens
from etx.progress.pace import Pace

_TICK_SECONDS = 0.1
# A Python function of etx that returns within this time shows no progress.
_QUIET_SECONDS = 2.0


class Progress:
    """This context manager keeps one line up to date in a terminal or a notebook, and removes it at the end.

    Call it with the name of a step, or with ``""`` to clear the line before you print something else. Elsewhere it is
    silent, unless you give a ``stream``, to which it logs long steps. With ``plain``, it logs in a terminal too. If
    ``stream`` is a function, it receives each line and nothing is shown, which suits a worker process.
    """

    def __init__(self, stream: TextIO | Callable[[str], None] | None = None, *, plain: bool = False) -> None:
        self._pass_on = stream if callable(stream) else None
        self._screen = None if callable(stream) else _screen(stream, plain)
        self._quiet_seconds = 0.0 if stream else _QUIET_SECONDS
        self._text, self._pace, self._started = "", Pace(), time.monotonic()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        if self._screen:
            self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._screen:
            self._ended.set()
            self._ticker.join()
            self("")

    def __call__(self, step: str) -> None:
        self._text = step
        if self._pass_on:
            self._pass_on(step)
        elif not step:
            self._draw()

    def advance(self, step: str, done: int, total: int, detail: str = "") -> None:
        """Show that ``done`` of the ``total`` parts of ``step`` are finished, with the time left."""
        self(self._pace.describe(step, done, total) + (f" ({detail})" if detail else ""))

    def _tick(self) -> None:
        while not self._ended.wait(_TICK_SECONDS):
            self._draw()

    def _draw(self) -> None:
        seconds = time.monotonic() - self._started
        if self._screen and seconds >= self._quiet_seconds:
            with self._lock, contextlib.suppress(OSError):  # The work goes on when its terminal has gone.
                self._screen(self._text, seconds)


def _screen(stream: TextIO | None, plain: bool) -> Callable[[str, float], None] | None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel") and not plain:
        return screens.Notebook()
    target = stream or sys.stderr
    if not plain and getattr(target, "isatty", bool)():
        return screens.Terminal(target)
    return screens.Log(stream) if stream else None
