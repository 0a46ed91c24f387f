"""Find Arm's emulation layer, try it on this machine's Vulkan driver, and turn it on. This imports no torch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import etx

# The graph layer calls the tensor layer, so it must come first.
_LAYERS = ("Graph", "Tensor")
_DISTRIBUTIONS = {
    "emulation_layer": "ai-ml-emulation-layer-for-vulkan",
    "scenario_runner": "ai-ml-sdk-scenario-runner",
    "vgfpy": "ai-ml-sdk-vgf-library",
}
# These say which drivers Vulkan's loader uses. They stay as the user has set them.
DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES")
_TRIAL = "import scenario_runner; scenario_runner.ScenarioBuilder().build()"
_NAME = "Arm's emulation layer for Vulkan"
_lock = threading.Lock()


def check() -> etx.Check:
    """Return whether the layer works here. If it does not, the check has the reason and the remedy."""
    if sys.platform != "linux":
        return etx.Check(_NAME, False, "etx uses it only on Linux", "To run the VGF itself, use Linux.")
    if missing := [f"{name}~=0.11.0" for module, name in _DISTRIBUTIONS.items() if not find_spec(module)]:
        remedy = f"To run the VGF itself: pip install {' '.join(missing)}, and apt install mesa-vulkan-drivers."
        return etx.Check(_NAME, False, "it is not installed in full", remedy)
    return _try_device(*map(os.environ.get, DRIVER_VARIABLES))


@functools.cache
def _try_device(*_drivers: str | None) -> etx.Check:
    """Create a Vulkan device with the layer in another process, because a driver that lacks a feature may crash."""
    libraries = os.pathsep.join(filter(None, [_folders()[1], os.environ.get("LD_LIBRARY_PATH")]))
    variables = {**os.environ, **_variables(), "LD_LIBRARY_PATH": libraries}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _TRIAL],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
            env=variables,
        )
        if done.returncode == 0:
            return etx.Check(_NAME, True, "it runs")
        said = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
    except (OSError, subprocess.TimeoutExpired) as error:
        said = type(error).__name__
    remedy = "To run the VGF itself, install a driver for Vulkan 1.3: apt install mesa-vulkan-drivers."
    if chosen := [name for name in DRIVER_VARIABLES if name in os.environ]:
        remedy += f" Check {' and '.join(chosen)} too."
    return etx.Check(_NAME, False, f"it cannot start ({said[:200]})", remedy)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Give the layer to each Vulkan instance that is created inside the block.

    ExecuTorch and the scenario runner ask for no layer themselves, so the loader's variables are the only way. The
    loader reads them when it creates an instance, and the user's own values are put back after that.
    """
    for name in _LAYERS:  # The layers' manifests give no folder, and LD_LIBRARY_PATH is read only at a process's start.
        folders = map(Path, _folders()[1].split(os.pathsep))
        ctypes.CDLL(str(next(path for folder in folders for path in folder.glob(f"libVkLayer_{name}.so"))))
    with _lock:
        own = {name: os.environ.get(name) for name in _variables()}
        os.environ.update(_variables())
        try:
            yield
        finally:
            for name, value in own.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


def _folders() -> tuple[str, str]:
    """Return the folder of the layers' manifests, and the search path of their libraries."""
    from emulation_layer.cli import get_deploy_paths

    paths = get_deploy_paths()
    return paths["VK_LAYER_PATH"], paths["LD_LIBRARY_PATH"]


def _variables() -> dict[str, str]:
    # Some loaders order the layers as they find them, so each manifest is named, and not their folder.
    return {
        "VK_LAYER_PATH": os.pathsep.join(f"{_folders()[0]}/VkLayer_{name}.json" for name in _LAYERS),
        "VK_INSTANCE_LAYERS": os.pathsep.join(f"VK_LAYER_ML_{name}_Emulation" for name in _LAYERS),
    }
