"""A runner for a backend that the host's ExecuTorch runtime does not have."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from etx.spec.records import Runner

if TYPE_CHECKING:
    from etx.runtime.interpreter import Backends, Function


def simulator(name: str, backends: Backends, note: str = "") -> Runner:
    """A runner that follows the saved program's instructions: partitions on your code, the rest in PyTorch.

    ``backends`` has a function for each backend's id. Given the bytes that the backend's ``preprocess`` made, it
    returns a function that runs that partition. As on the device, that gets one list: the inputs, and then tensors
    shaped like the outputs. It returns the outputs, as tensors, arrays or raw bytes. As for any runner, the
    function in ``backends`` must be picklable, and raises ``UnavailableError`` if it cannot run on this machine.
    """
    return Runner(name, functools.partial(_load, backends=dict(backends)), note)


def _load(program: bytes, method: str, backends: Backends) -> Function:
    from etx.runtime.interpreter import Plan

    return Plan(program, method, backends)
