"""Rewords the failures that are the model's doing, to give its line, the cause, and a rewrite that works."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from etx.job.method import Method

ETX_API = 1


@etx.hookimpl
def export_scope() -> contextlib.AbstractContextManager[None]:
    from etx_builtins.diagnostics import explain

    return explain.explaining_capture()


@etx.hookimpl
def check_methods(methods: Sequence[Method]) -> None:
    from etx_builtins.diagnostics import explain

    for method in methods:
        explain.refuse_unknown_types(method.program)


@etx.hookimpl(trylast=True)
def wrap_build(methods: list[Method], proceed: Callable[[], etx.ExportResult]) -> etx.ExportResult:
    from etx_builtins.diagnostics import explain

    # The failures of lowering are explained below, from the graphs as the passes have left them.
    with explain.explaining_sizes((method.program for method in methods), ("lowering-failed", "serialization-failed")):
        return proceed()


@etx.hookimpl(trylast=True)
def wrap_lowering(methods: list[Method], proceed: Callable[[], etx.ExportResult]) -> etx.ExportResult:
    from etx_builtins.diagnostics import explain

    with explain.explaining_sizes(method.program for method in methods):
        return proceed()
