"""Describe how far a step has come, with the time that it has left."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

# A shorter step gets no estimate, which would only measure its start-up. A quick export thus never imports rich.
_MIN_SECONDS = 1.0


def duration(seconds: float) -> str:
    """Return a rounded time, such as ``20 s`` or ``1 h 35 min``."""
    if seconds < 90:
        return f"{max(round(seconds), 1)} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


class Pace:
    """This estimates the time left in one step. It restarts when the step's name changes or its count goes back."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._step, self._done = clock, "", 0
        self._tracker: rich.progress.Progress | None = None

    def describe(self, step: str, done: int, total: int) -> str:
        """Return a line such as ``Fitting, 3 of 36, about 20 s left``."""
        now = self._clock()
        if step != self._step or done < self._done:
            self._step, self._start, self._done_at_start, self._tracker = step, now, done, None
        self._done, text = done, f"{step}, {done} of {total}"
        if done >= total or now - self._start < _MIN_SECONDS:
            return text
        if self._tracker is None:
            from rich.progress import Progress

            self._tracker = Progress(disable=True, get_time=lambda: self._start, speed_estimate_period=math.inf)
            self._tracker.advance(self._tracker.add_task(step, total=total, completed=self._done_at_start), 0)
        self._tracker.get_time = lambda: now
        (task,) = self._tracker.tasks
        self._tracker.update(task.id, completed=done, total=total)
        return text if task.time_remaining is None else f"{text}, about {duration(task.time_remaining)} left"
