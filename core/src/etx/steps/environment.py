"""This module makes the settings that last for an export, and puts them back afterwards."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
import threading
from collections.abc import Iterator

import torch
from torch.export import ExportedProgram

from etx.job.plan import Plan
from etx.registry.quiet import no_logs, no_warnings

# Tracing and some backends keep process-wide state, so exports in one process take turns.
_ONE_AT_A_TIME = threading.RLock()
# A collection takes about a second, which a smaller model would not repay.
_MANY_WEIGHTS = 30_000_000


@contextlib.contextmanager
def exporting(plan: Plan) -> Iterator[None]:
    with (
        _ONE_AT_A_TIME,
        _rare_collections(),
        contextlib.nullcontext() if plan.debug else _quiet(),
        # An inference tensor cannot be traced or trained, and the caller may be in that mode.
        torch.inference_mode(False),
        plan.plugins.scope("export_scope", plan=plan),
    ):
        yield


def release_memory(program: ExportedProgram) -> None:
    """Give the system back the copies of a large model's weights that the last step has dropped.

    Graphs are reference cycles, which only a collection frees, and glibc keeps freed blocks of a few megabytes.
    """
    if sum(tensor.numel() for tensor in program.state_dict.values()) > _MANY_WEIGHTS:
        gc.collect()
        trim_heap()


def trim_heap() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with no_logs(), no_warnings():
        yield


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Collect garbage less often, in all threads. Scanning the objects of tracing takes a quarter of the time."""
    thresholds = gc.get_threshold()
    if thresholds[0]:
        gc.set_threshold(max(thresholds[0], 200_000), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
