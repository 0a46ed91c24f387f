"""Find Qualcomm's libraries, and check that they suit this machine and the installed ExecuTorch.

ExecuTorch downloads an SDK when one of its entry points for Qualcomm finds none. This plugin calls none of those.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import importlib.util
import math
import mmap
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import etx

ROOT = "QNN_SDK_ROOT"
TIMEOUT = "QUALCOMM_TIMEOUT"
_DEFAULT_SECONDS = 1800
_WHEEL = "onnxruntime-qnn"
_LIBRARIES = ("libQnnSystem.so", "libQnnHtp.so")
_NAME = "Qualcomm's libraries"


class _Match(NamedTuple):
    """The wheel that goes with a series of ExecuTorch, and the releases of QNN whose structures it can read."""

    wheel: str
    oldest: tuple[int, int]
    newest: tuple[int, int]


_MATCHES = {"1.5": _Match("2.5.0", (2, 37), (2, 49)), "1.6": _Match("2.7.0", (2, 51), (2, 51))}


class Libraries(NamedTuple):
    """The folder of the libraries, and their release of QNN, such as ``2.51.0``."""

    folder: Path
    release: str

    def load(self) -> None:
        """Load the libraries into this process. ExecuTorch then finds them by name, with no ``LD_LIBRARY_PATH``."""
        for name in _LIBRARIES:
            ctypes.CDLL(str(self.folder / name))


def find() -> Libraries:
    """Return the libraries under ``QNN_SDK_ROOT``, or else those of the wheel. Raise if they cannot be used."""
    machine = f"{platform.system()} on {platform.machine()}"
    if machine != "Linux on x86_64":
        remedy = "Use such a machine. WSL or a container will do."
        raise _unavailable(f"they need Linux on x86_64, and this is {machine}", remedy)
    executorch = _version("executorch")
    if not (match := _MATCHES.get(".".join(executorch.split(".")[:2]))):
        raise _unavailable("they need ExecuTorch 1.5 or 1.6", 'Run: pip install "executorch>=1.5.1,<1.7"')
    install = f'pip install "{_WHEEL}=={match.wheel}"'
    if root := os.environ.get(ROOT):
        return _in_sdk(root, match, executorch, f"Point {ROOT} at such an SDK. Or unset it, and run: {install}")
    if (installed := _version(_WHEEL)) != match.wheel or not (spec := importlib.util.find_spec("onnxruntime_qnn")):
        wrong = f"{_WHEEL} {installed} does not go with ExecuTorch {executorch}"
        cause = wrong if installed not in ("", match.wheel) else f"they are not installed, and {ROOT} is not set"
        raise _unavailable(cause, f"Run: {install}")
    try:
        ctypes.CDLL("libatomic.so.1")  # The wheel brings every other library that it links.
    except OSError:
        raise _unavailable("they need libatomic.so.1", "Run: apt install libatomic1") from None
    folder = Path(str(spec.origin)).parent
    if not (release := re.search(r"qnn_version = '(.+)'", (folder / "build_and_package_info.py").read_text())):
        raise _unavailable(f"{_WHEEL} is damaged", f"Run: {install} --force-reinstall --no-deps")
    return Libraries(folder, release[1])


@functools.cache
def _in_sdk(root: str, match: _Match, executorch: str, remedy: str) -> Libraries:
    folder = Path(root).absolute() / "lib" / "x86_64-linux-clang"
    oldest, newest = (".".join(map(str, end)) for end in (match.oldest, match.newest))
    wanted = f"ExecuTorch {executorch} needs QNN {oldest}" + f" to {newest}" * (oldest != newest)
    paths = [folder / name for name in _LIBRARIES]
    if not all(path.is_file() and path.stat().st_size for path in paths):
        raise _unavailable(f"{ROOT} has no {' and '.join(_LIBRARIES)} in {folder}, and {wanted}", remedy)
    with paths[-1].open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        build = re.search(rb"v2\.(\d+)\.(\d+)\.\d{6}", content)
        numbers = (2, int(build[1]), int(build[2])) if build else ()
        del build  # It refers to the mapping, which could then not be closed.
    release = ".".join(map(str, numbers))
    if not match.oldest <= numbers[:2] <= match.newest:
        raise _unavailable(f"{ROOT} has QNN {release or 'of an unknown release'}, and {wanted}", remedy)
    linked = subprocess.run(["ldd", *paths], capture_output=True, text=True, check=False).stdout
    if absent := sorted(set(re.findall(r"(\S+) => not found", linked))):
        raise _unavailable(f"they need {', '.join(absent)}", "Run: apt install libc++1 libatomic1")
    return Libraries(folder, release)


def checks() -> list[etx.Check]:
    try:
        return [etx.Check(_NAME, True, f"QNN {find().release}")]
    except etx.UnavailableError as error:
        return [etx.Check(_NAME, False, error.cause.removeprefix(f"{_NAME}: "), error.remedy)]


def most_seconds() -> int:
    """Return how long one call of the compiler or the simulator may take before it counts as hung."""
    given = os.environ.get(TIMEOUT) or str(_DEFAULT_SECONDS)
    if not re.fullmatch(r"[0-9]{1,8}(\.[0-9]*)?", given) or not float(given):
        raise etx.UsageError(f"{TIMEOUT} is {given!r}.", "Set it to a number of seconds above 0.", code="bad-option")
    return math.ceil(float(given))


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _unavailable(cause: str, remedy: str) -> etx.UnavailableError:
    return etx.UnavailableError(f"{_NAME}: {cause}", remedy, code="no-runner")
