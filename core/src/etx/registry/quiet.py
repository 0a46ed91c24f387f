"""This module hides the libraries' logs and warnings in one thread. Other threads keep theirs.

What concerns the user goes through the context, or is raised.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from etx._compat.patching import patch


@contextlib.contextmanager
def no_logs() -> Iterator[None]:
    """Drop this thread's log records."""
    with (
        patch(logging.Logger, "isEnabledFor", lambda *args, **kwargs: False),
        # Some backends call this on import, which would take over the logging of the user's program.
        patch(logging, "basicConfig", lambda *args, **kwargs: None),
    ):
        yield


class _ThreadPattern(threading.local):
    """In a warnings filter, this stands for the message's pattern. It matches only in a thread that turns it on."""

    is_on = False

    def match(self, _message: str) -> bool:
        return self.is_on


@contextlib.contextmanager
def no_warnings() -> Iterator[None]:
    """Ignore this thread's warnings. ``warnings.catch_warnings`` would ignore those of every thread."""
    pattern = _ThreadPattern()
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", pattern, Warning, None, 0))
    pattern.is_on = True
    try:
        yield
    finally:
        pattern.is_on = False  # Another thread's ``catch_warnings`` may hold a copy of the list.
        with contextlib.suppress(ValueError):
            filters.remove(entry)
