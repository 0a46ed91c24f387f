"""The time that a step has left, from how fast its parts have been finished."""

from __future__ import annotations

import time
from collections.abc import Callable

# Before this, a rate says more about starting up than about the work.
_FEWEST_SECONDS = 1.0


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds), 1)} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


class Pace:
    """It starts anew when the step's name changes or its count goes back."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._step = clock, ""
        # The count and the time, when the step was first heard of and when the count last grew.
        self._first = self._last = (0, 0.0)

    def describe(self, step: str, done: int, total: int) -> str:
        """As in ``Fitting, 3 of 36, about 20 s left``. Asked again with the same count, it counts down."""
        now = self._clock()
        if step != self._step or done < self._last[0]:
            self._step, self._first, self._last = step, (done, now), (done, now)
        elif done > self._last[0]:
            self._last = (done, now)
        text = f"{step}, {done} of {total}"
        parts, seconds = self._last[0] - self._first[0], self._last[1] - self._first[1]
        if not parts or done >= total or seconds < _FEWEST_SECONDS:
            return text
        waited = now - self._last[1]
        each = max(seconds / parts, (seconds + waited) / (parts + 1))  # The part in hand may be overdue.
        return f"{text}, about {duration((total - done) * each - min(waited, 0.9 * each))} left"
