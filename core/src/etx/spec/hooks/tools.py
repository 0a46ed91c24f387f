"""The hooks behind commands and tools, which work on saved programs or study an export."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etx.spec.hooks.markers import hookspec

if TYPE_CHECKING:
    import click

    from etx.job.request import Request
    from etx.spec.records import Call, Runner


@hookspec
def get_commands() -> Iterable[click.Command]:
    """Add commands to ``etx``: ``return [flash]``, where ``flash`` is a click command."""


@hookspec
def time_generation(program: Any, seconds: float) -> Mapping[str, Any] | None:
    """For ``etx bench``, time an ``etx.Program`` that generates, or return None if you cannot call its methods.

    ``return {"decode_tokens_per_second": 90.0, "inputs": [token, position]}``. The ``inputs`` are those of one step,
    which ``etx bench`` then profiles. It shows the other keys.
    """


@hookspec
def get_known_answers(
    buffer: bytes, manifest: Mapping[str, Any] | None, inputs: Path | None, runner: Runner | None
) -> list[Call] | None:
    """Answer ``etx.known_answers`` for a saved program. The owners of its recipe and its passes are asked first."""


@hookspec
def create_study(request: Request, progress: Callable[[str], None], original: Any, proceed: Callable[[], Any]) -> Any:
    """Supply the object that does the work of an ``etx.Draft``, and has the same members. ``proceed()`` gives ours.

    ``original`` is the study of the draft that this one is a variant of, or None.
    """


@hookspec
def get_environment_variables() -> Iterable[str]:
    """List the environment variables that can change your part of an export: ``return ["ACME_SDK_ROOT"]``.

    They become part of the cache's key. If an active plugin lacks this hook, the whole environment does.
    """
