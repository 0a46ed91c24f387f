"""These classes show a line of progress in a terminal, a notebook or a log.

Each is called with the line and the seconds since the work began. An empty line clears the display.
"""

from __future__ import annotations

import html
import sys
from typing import Any, TextIO

from etx.progress.pace import duration

# A log gets a line only for a step that lasts this long, and then one at each interval if the step has moved on.
_LONG_STEP_SECONDS, _INTERVAL_SECONDS = 3.0, 30.0


class Terminal:
    """This shows a spinner and one line in a terminal. The line is cut to the terminal's width."""

    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn
        from rich.table import Column

        self._display = Progress(
            SpinnerColumn(table_column=Column(width=1)),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=Console(file=stream, force_jupyter=False),
            expand=True,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._display.add_task("", total=None)

    def __call__(self, text: str, seconds: float) -> None:
        if text:
            printable = "".join(char if char.isprintable() else " " for char in text)
            self._display.update(self._task, description=f"[{duration(seconds)}] {printable}", refresh=True)
            self._display.start()
        else:
            self._display.live.stop()


class Notebook:
    """This updates one output of a notebook. rich would need ipywidgets for that, which many kernels lack."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._line = ""

    def __call__(self, text: str, seconds: float) -> None:
        line = text and f"[{duration(seconds)}] {text}"
        if line == self._line:
            return
        self._line = line
        bundle = {"text/plain": line, "text/html": line and f"<pre>{html.escape(line)}</pre>"}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


class Log:
    """This writes an occasional line to a log. rich prints nothing to a file until the work has ended."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._step, self._printed, self._due = stream, "", "", 0.0

    def __call__(self, text: str, seconds: float) -> None:
        step = text.partition(",")[0]  # The counts follow the comma.
        if step and step != self._step:
            self._step, self._due = step, seconds + _LONG_STEP_SECONDS
        if step and seconds >= self._due and text != self._printed:
            self._printed, self._due = text, seconds + _INTERVAL_SECONDS
            print(f"{text}...", file=self._stream, flush=True)
