"""The cache of exports, and the saved inputs of those that failed verification.

A model that is data is looked up before any work. One that is code is looked up once it has been captured.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

import etx

if TYPE_CHECKING:
    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.job.request import Request

ETX_API = 1


@etx.hookimpl
def get_commands() -> list[click.Command]:
    from etx_builtins.cache import command

    return [command.cache]


@etx.hookimpl(tryfirst=True)
def wrap_export(
    request: Request, context: etx.Context, progress: Callable[[str], None], proceed: Callable[[], etx.ExportResult]
) -> etx.ExportResult:
    from etx_builtins.cache import failures, session

    target = request.destination
    with failures.saving_inputs(target and target.with_name(f"{target.name}.failed.npz")):
        # A draft brings a session of its own, to learn which files the export has read.
        own = context.state.get(session.STATE) or session.CacheSession(request, progress)
        return own.export(context, proceed)


@etx.hookimpl(tryfirst=True)
def wrap_build(methods: list[Method], plan: Plan, proceed: Callable[[], etx.ExportResult]) -> etx.ExportResult:
    from etx_builtins.cache import session

    own = plan.context.state.get(session.STATE)
    return (own and own.after_capture(plan, methods)) or proceed()
