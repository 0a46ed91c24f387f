"""Call Qualcomm's compiler in a process of its own, so that its log stays there and a crash is only an error."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import etx
from etx_plugin_qualcomm import _compat, sdk
from etx_plugin_qualcomm.records import Operator

_STARTUP_SECONDS = 60


class Target(NamedTuple):
    """What a program is compiled for: a chip, and whether that computes in float16 or in integers."""

    soc: str
    is_float: bool

    @property
    def options(self) -> bytes:
        return _compat.compile_options(self.soc, self.is_float)


_running = contextvars.ContextVar[tuple[Target, etx.WorkerPool]]("qualcomm_compiler")


@contextlib.contextmanager
def running(target: Target, _context: etx.Context) -> Iterator[None]:
    """Keep one compiler's process for all the calls in this block, which then compile for ``target``."""
    with etx.WorkerPool(1, reuse=True, startup_seconds=_STARTUP_SECONDS) as pool:
        token = _running.set((target, pool))
        try:
            yield
        finally:
            _running.reset(token)


def target() -> Target:
    return _running.get()[0]


def accepts(graphs: Sequence[Sequence[Operator]]) -> list[bool]:
    """Tell for each graph whether QNN's validator takes all its operators."""
    return list(_call("accepts", graphs)) if graphs else []


def compile_graph(method: str, graph: Sequence[Operator]) -> bytes | list[str]:
    """Return the graph's context binary, or else the errors that the compiler has logged."""
    result: bytes | list[str] = _call("compile_graph", method, graph)
    return result


def _call(function: str, *arguments: Any) -> Any:
    task = etx.Task(f"{__package__}.worker:{function}", [sdk.find(), target().options, *arguments], sdk.most_seconds())
    ((_, result),) = _running.get()[1].run([task])
    if isinstance(result, etx.RunError):
        remedy = f"Set {sdk.TIMEOUT} to more seconds." if result.code == "timeout" else "Try another recipe or soc."
        raise etx.ExportError(f"Qualcomm's compiler failed. {result.cause}", remedy, code=result.code) from result
    if isinstance(result, etx.EtxError):
        raise result
    return result
