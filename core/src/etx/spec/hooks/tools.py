"""The hooks behind commands and tools, which work on saved programs or study an export."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from etx.spec.hooks.markers import hookspec

if TYPE_CHECKING:
    import click


@hookspec
def get_commands() -> Iterable[click.Command]:
    """Add commands to ``etx``: ``return [flash]``, where ``flash`` is a click command."""


@hookspec
def time_generation(program: Any, seconds: float) -> Mapping[str, Any] | None:
    """For ``etx bench``, time an ``etx.Program`` that generates, or return None if you cannot call its methods.

    ``return {"decode_tokens_per_second": 90.0, "inputs": [token, position]}``. The ``inputs`` are those of one step,
    which ``etx bench`` then profiles. It shows the other keys.
    """
