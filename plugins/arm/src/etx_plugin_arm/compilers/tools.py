"""Whether Arm's tools are on this machine."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import shutil
import subprocess
import sysconfig

import etx
from etx_plugin_arm.emulation import layer

_CANNOT_START = (
    'Releases before 0.11 need glibc 2.38. Run: pip install --upgrade "ai-ml-sdk-model-converter==0.11.*". '
    "If you have set MODEL_CONVERTER_PATH, unset it."
)


def checks(kind: str) -> list[etx.Check]:
    found = [_installed("tosa-tools")]  # ExecuTorch's passes for Cortex-M import it too.
    if kind == "ethos-u":
        found.append(_installed("ethos-u-vela"))
    if kind == "vgf":
        found += [_converter_starts(converter()), _verified_on()]
    return found


def _verified_on() -> etx.Check:
    """Say what verification will run. The check always passes, and its text puts that into the cache's key."""
    if (check := layer.check()).ok:
        return etx.Check("VGF verification", True, f"the VGF itself, on {check.name}")
    return etx.Check("VGF verification", True, f"only the TOSA, without {check.name}: {check.detail}. {check.remedy}")


def _installed(distribution: str) -> etx.Check:
    try:
        return etx.Check(distribution, True, importlib.metadata.version(distribution))
    except importlib.metadata.PackageNotFoundError:
        return etx.Check(distribution, False, "not installed", 'Run: pip install "executorch[ethos-u]"')


def converter() -> str | None:
    """The VGF converter. pip puts it beside the interpreter, which need not be on the PATH."""
    places = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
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
