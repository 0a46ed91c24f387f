"""Make the runner that executes a saved VGF program on the emulation layer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import etx
from etx_plugin_arm.emulation import layer

BACKEND = "VgfBackend"
_NAME = "vulkan-emulation-layer"
_NOTE = "The VGF in the saved file ran on Arm's emulation layer for Vulkan, through {}. Arm's GPU driver was not run."

_Run = Callable[[list[Any]], Sequence[Any]]
_Load = Callable[[bytes, str], _Run]


def create(on_tosa: etx.Runner | None) -> etx.Runner:
    """Return the runner. During an export, ``on_tosa`` runs the TOSA that the program was converted from."""
    from executorch.runtime import Runtime

    if BACKEND in Runtime.get().backend_registry.registered_backend_names:
        runner, through = etx.get_runner("executorch"), "ExecuTorch's VGF backend"
    else:
        runner, through = etx.simulator(_NAME, {BACKEND: _load_partition}), "Arm's scenario runner"
    load = functools.partial(_load, runner.load, on_tosa.load if on_tosa else None)
    return etx.Runner(_NAME, load, _NOTE.format(through))


def _load_partition(payload: bytes) -> _Run:
    from etx_plugin_arm.emulation.scenario import Partition

    return Partition(payload)


def _load(load: _Load, load_tosa: _Load | None, program: bytes, method: str) -> _Run:
    with layer.enabled():
        emulated = load(program, method)
    reference = None
    with contextlib.suppress(etx.UnavailableError):  # The TOSA has a custom shader, or a plugin has edited the VGF.
        reference = load_tosa(program, method) if load_tosa else None

    def run(inputs: list[Any]) -> Sequence[Any]:
        # Only the reference model reports an input on which TOSA leaves the result undefined, as in an overflow.
        if reference:
            reference(inputs)
        return emulated(inputs)

    return run
