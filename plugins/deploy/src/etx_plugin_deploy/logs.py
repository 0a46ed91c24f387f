"""Read what another program has printed."""

from __future__ import annotations


def last_line(text: str) -> str:
    """Return the last line of ``text``, cut to a length that fits an error message."""
    return "".join(text.strip().splitlines()[-1:]).strip()[:300]
