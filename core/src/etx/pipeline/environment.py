"""Process-wide settings for the length of an export, put back afterwards."""

from __future__ import annotations

import contextlib
import gc
import threading
import warnings
from collections.abc import Iterator

import torch

from etx.job import Job
from etx.quiet import no_logs

# Tracing and some backends keep process-wide state, so exports in one process take turns.
_ONE_AT_A_TIME = threading.RLock()


@contextlib.contextmanager
def exporting(job: Job) -> Iterator[None]:
    with _ONE_AT_A_TIME, _rare_collections(), contextlib.nullcontext() if job.debug else _quiet():
        # An inference tensor cannot be traced or trained, and the caller may be in that mode.
        with torch.inference_mode(False):
            yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with no_logs(), warnings.catch_warnings(action="ignore"):
        yield


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Tracing makes millions of objects, and at the default thresholds scanning them takes a quarter of the time."""
    thresholds = gc.get_threshold()
    if thresholds[0]:
        gc.set_threshold(max(thresholds[0], 200_000), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
