"""This module tells what this machine can do with Core ML programs. It imports neither torch nor coremltools."""

from __future__ import annotations

import importlib.util
import platform
from collections.abc import Callable, Sequence
from typing import Any

import etx
from etx_plugin_coreml.options import MACOS

BACKEND = "CoreMLBackend"
_NOTE = "Apple's compiler did not run. etx evaluated the MIL program in the saved file, operator by operator."


def checks() -> list[etx.Check]:
    machine = f"{platform.system()} on {platform.machine()}"
    if platform.system() != "Darwin" and machine != "Linux on x86_64":
        return [etx.Check("macOS, or Linux on x86_64", False, machine, "Export on such a machine.")]
    is_installed = importlib.util.find_spec("coremltools") is not None
    found = [etx.Check("coremltools", is_installed, remedy="On Python 3.11 to 3.13, run: pip install coremltools==9.0")]
    # The release decides which runner verifies, and a check's detail is in the cache's key.
    return [*found, etx.Check("macOS", True, release)] if (release := platform.mac_ver()[0]) else found


def has_core_ml(target: int) -> bool:
    """Tell whether this is a Mac that is new enough to run a program for that iOS release."""
    return int(platform.mac_ver()[0].partition(".")[0] or 0) >= MACOS.get(target, max(MACOS.values()))


def evaluator() -> etx.Runner:
    """Return the runner that evaluates each partition's MIL program."""
    return etx.simulator("coreml/mil", {BACKEND: _load}, _NOTE)


def _load(payload: bytes) -> Callable[[list[Any]], Sequence[Any]]:
    if failed := [check for check in checks() if not check.ok]:
        raise etx.UnavailableError(f"Core ML's evaluator needs {failed[0].name}.", failed[0].remedy, code="no-runner")
    from etx_plugin_coreml.evaluation.partition import Partition

    return Partition(payload)
