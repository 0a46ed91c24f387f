"""Which device the user has configured, if any. None is ever looked for unasked."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import etx
from etx_plugin_samsung.options import DEVICE_FORM, DeviceOptions
from etx_plugin_samsung.phone import connection, kernels

_CONFIGURE = "To run it on a phone, set ETX_SAMSUNG_DEVICE to adb, adb:SERIAL or devicefarm, and ETX_SAMSUNG_RUNNER."


def _settings(options: DeviceOptions) -> tuple[str | None, Path | None]:
    executable = options.executor_runner or os.environ.get("ETX_SAMSUNG_RUNNER")
    device = options.device or os.environ.get("ETX_SAMSUNG_DEVICE") or None
    return device, Path(executable).expanduser().absolute() if executable else None


def checks(options: DeviceOptions) -> list[etx.Check]:
    device, executable = _settings(options)
    if device is None:
        return [etx.Check("Samsung device", True, "none is configured, so ENN programs are unverified")]
    if not DEVICE_FORM.fullmatch(device):
        return [etx.Check("Samsung device", False, f"ETX_SAMSUNG_DEVICE is {device}", _CONFIGURE)]
    tool = connection.tool(device)
    is_built = bool(executable and executable.is_file())
    return [
        etx.Check(tool, bool(shutil.which(tool)), shutil.which(tool) or "not on the PATH", f"Install {tool}."),
        etx.Check(
            "enn_executor_runner",
            is_built,
            f"{executable}{'' if is_built else ' does not exist'}" if executable else "not given",
            "Build it with backends/samsung/build.sh -b android, then examples/samsung/build.sh if there is one, "
            "and give -O executor_runner=FILE.",
        ),
    ]


def preview_checks(options: DeviceOptions) -> list[etx.Check]:
    """The preview quantizes and dequantizes on the CPU, which an ENN program leaves to the NPU."""
    found, executable = checks(options), _settings(options)[1]
    if executable and executable.is_file():
        has_them = not kernels.missing(executable, [kernels.QUANTIZED])
        detail = f"{'in' if has_them else 'not in'} {executable}"
        remedy = f"{kernels.REMEDY} Or drop the option device, to verify the preview on this machine."
        found.append(etx.Check("Quantized kernels", has_them, detail, remedy))
    return found


def runner(options: DeviceOptions) -> etx.Runner:
    device, executable = _settings(options)
    if failed := [check for check in checks(options) if not check.ok]:
        raise etx.UnavailableError(f"{failed[0].name}: {failed[0].detail}.", failed[0].remedy, code="no-runner")
    load = functools.partial(_load, device=device, executable=executable, timeout=options.device_timeout)
    return etx.Runner(f"enn_executor_runner over {connection.tool(device or 'adb')}", load)


def _load(
    program: bytes, method: str, device: str | None, executable: Path | None, timeout: float
) -> Callable[[list[Any]], Sequence[Any]]:
    if device is None or executable is None:
        raise etx.UnavailableError(
            "An ENN program runs only on an Exynos NPU, and no device is configured.", _CONFIGURE, code="no-runner"
        )
    from etx_plugin_samsung.phone.remote import RemoteMethod

    return RemoteMethod(program, method, functools.partial(connection.connect, device, timeout), executable)
