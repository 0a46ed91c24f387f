"""What only a library's message tells. ``test_remote_code_runs_only_when_asked_for`` fails when its words change."""

from __future__ import annotations


def needs_remote_code(error: BaseException) -> bool:
    """transformers raises a plain ValueError for it."""
    return "trust_remote_code" in str(error)
