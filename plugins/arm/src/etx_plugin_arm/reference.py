"""One TOSA graph on the reference model."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import tosa_reference_model
from tosa.Op import Op
from tosa.TosaGraph import TosaGraph

import etx


def arity(tosa: bytes) -> tuple[int, int]:
    block = TosaGraph.GetRootAs(tosa).Regions(0).Blocks(0)
    return block.InputsLength(), block.OutputsLength()


def has_custom_operator(tosa: bytes) -> bool:
    """Return whether the graph calls a shader of its own, as ``grid_sample`` does. The reference model runs none."""
    block = TosaGraph.GetRootAs(tosa).Regions(0).Blocks(0)
    return any(block.Operators(index).Op() == Op.CUSTOM for index in range(block.OperatorsLength()))


def run(tosa: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs, each as an array of bytes."""
    with _no_banner():
        outputs, status = tosa_reference_model.run(tosa, [np.ascontiguousarray(array) for array in inputs])
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise etx.RunError(
            f"The TOSA reference model gives the status {status.name}: the graph breaks a rule of the specification "
            "on this input, so hardware may compute anything.",
            "Calibrate on inputs like this one, or try another precision.",
        )
    return outputs


@contextlib.contextmanager
def _no_banner() -> Iterator[None]:
    """On each run, native code prints to standard output that it can read TOSA 1.0."""
    # Windows has no handle for the process's own symbols. There, Python and the reference model share this C library.
    flush = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush
    flush(None)
    original = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        flush(None)
        os.dup2(original, 1)
        os.close(original)
