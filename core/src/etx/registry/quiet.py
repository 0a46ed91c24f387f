"""Keep the libraries' logs away from the user. What concerns them goes through the context, or is raised."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def no_logs() -> Iterator[None]:
    # Some backends call logging.basicConfig on import, which would take over the logging of the user's program.
    # It does nothing while the root logger has a handler.
    disabled, guard = logging.root.manager.disable, logging.NullHandler()
    logging.root.addHandler(guard)
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(disabled)
        logging.root.removeHandler(guard)
