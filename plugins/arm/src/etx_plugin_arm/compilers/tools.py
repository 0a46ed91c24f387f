"""Whether Arm's tools are on this machine."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import shutil
import subprocess
import sysconfig

import etx

_CANNOT_START = (
    "It needs glibc 2.38. On an older system, set MODEL_CONVERTER_PATH to a wrapper that runs it on conda-forge's "
    "sysroot_linux-64=2.39; plugins/arm/scripts/wrap_converter.sh writes one. Otherwise reinstall the vgf extra."
)


def checks(kind: str) -> list[etx.Check]:
    found = [_installed("tosa-tools")]  # ExecuTorch's passes for Cortex-M import it too.
    if kind == "ethos-u":
        found.append(_installed("ethos-u-vela"))
    if kind == "vgf":
        found.append(_converter_starts(converter()))
    return found


def _installed(distribution: str) -> etx.Check:
    try:
        return etx.Check(distribution, True, importlib.metadata.version(distribution))
    except importlib.metadata.PackageNotFoundError:
        return etx.Check(distribution, False, "not installed", 'Run: pip install "executorch[ethos-u]"')


def converter() -> str | None:
    """The VGF converter. pip puts it beside the interpreter, which need not be on the PATH."""
    places = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    return os.environ.get("MODEL_CONVERTER_PATH") or shutil.which("model-converter", path=places)


@functools.cache
def _converter_starts(path: str | None) -> etx.Check:
    name = "VGF model converter"
    if path is None:
        return etx.Check(name, False, "not installed", 'Install the vgf extra: pip install "./plugins/arm[vgf]"')
    variables = dict(os.environ)
    if libraries := variables.get("MODEL_CONVERTER_LIB_DIR"):  # As ExecuTorch starts it.
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [libraries, variables.get("LD_LIBRARY_PATH")]))
    try:
        done = subprocess.run(
            [path, "--version"], capture_output=True, text=True, errors="replace", timeout=60, env=variables
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return etx.Check(name, False, f"cannot start: {error}", "Correct or unset MODEL_CONVERTER_PATH.")
    if done.returncode == 0:
        return etx.Check(name, True, " ".join(done.stdout.split())[:80])
    said = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[0]
    return etx.Check(name, False, f"cannot start: {said[:400]}", _CANNOT_START)
