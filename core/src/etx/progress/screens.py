"""The places where a line of progress can be shown. An empty line clears it."""

from __future__ import annotations

import html
import sys
from typing import Any, Protocol, TextIO

from etx.progress.pace import duration

# In a log, only a step that lasts this long gets a line, and then another at each interval if it has moved on.
_LONG_STEP_SECONDS, _INTERVAL_SECONDS = 3.0, 30.0


class Screen(Protocol):
    def show(self, text: str, seconds: float) -> None:
        """``seconds`` have passed since the work began."""

    def close(self) -> None: ...


def notebook_shell() -> Any:
    """The IPython kernel that this code runs in, if any."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "kernel") else None


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        self._spinner = Spinner("dots")
        self._live = Live(
            console=Console(file=stream, force_jupyter=False),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def show(self, text: str, seconds: float) -> None:
        from rich.text import Text

        if not text:
            self._live.stop()
            return
        line = Text("".join(char if char.isprintable() else " " for char in f"[{duration(seconds)}] {text}"))
        line.truncate(max(self._live.console.width - 3, 1), overflow="ellipsis")
        self._spinner.update(text=line)
        self._live.update(self._spinner)
        self._live.start()
        self._live.refresh()

    def close(self) -> None:
        self._live.stop()


class Notebook:
    """One output of the cell, which is replaced."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._line = ""

    def show(self, text: str, seconds: float) -> None:
        line = text and f"[{duration(seconds)}] {text}"
        if line == self._line:
            return
        self._line = line
        bundle = {"text/plain": line, "text/html": line and f"<pre>{html.escape(line)}</pre>"}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def close(self) -> None:
        self.show("", 0)


class Log:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._step, self._printed, self._due = stream, "", "", 0.0

    def show(self, text: str, seconds: float) -> None:
        step = text.partition(",")[0]  # Without its counts.
        if step and step != self._step:
            self._step, self._due = step, seconds + _LONG_STEP_SECONDS
        if step and seconds >= self._due and text != self._printed:
            self._printed, self._due = text, seconds + _INTERVAL_SECONDS
            print(f"{text}...", file=self._stream, flush=True)

    def close(self) -> None:
        """What was printed stays."""
