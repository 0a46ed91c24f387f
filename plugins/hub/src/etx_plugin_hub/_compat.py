"""This module holds what only a library's message tells. ``test_hub_compat.py`` fails when the words change."""

from __future__ import annotations


def needs_remote_code(error: BaseException) -> bool:
    """Return whether a model needs code from its repository. transformers raises a plain ValueError for that."""
    return "trust_remote_code" in str(error)
