"""Find ExecuTorch's headers and libraries in the wheel for a given processor."""

from __future__ import annotations

import importlib.metadata
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import etx
from etx_plugin_deploy import cache
from etx_plugin_deploy.logs import last_line

ARCHITECTURES = ("aarch64", "x86_64")
NAMES = [
    *("executorch", "executorch_threadpool", "executorch_backend_xnnpack"),
    *("executorch_kernels_optimized", "executorch_kernels_quantized"),
]
BACKENDS = {"XnnpackBackend"}
INCLUDES = ["include", "include/executorch/runtime/core/portable_type/c10"]
# As the wheel's libraries were compiled.
DEFINITIONS = ["C10_USING_CUSTOM_GENERATED_MACROS", "ET_EVENT_TRACER_ENABLED", "ET_USE_THREADPOOL"]
SOURCES = Path(__file__).with_name("cpp")


def version() -> str:
    return importlib.metadata.version("executorch").partition("+")[0]


def licence() -> str:
    return importlib.metadata.distribution("executorch").read_text("licenses/LICENSE") or ""


def folder(architecture: str, progress: cache.Progress) -> Path:
    """Return the folder that has ``include`` and ``lib``. For another processor, pip fetches the same release."""
    if (sys.platform, platform.machine()) == ("linux", architecture):
        return Path(str(importlib.metadata.distribution("executorch").locate_file("executorch")))
    name = f"executorch-{version()}-{architecture}"
    return cache.made(name, lambda into: _fetch(architecture, into, progress), progress) / "executorch"


def files(root: Path) -> list[Path]:
    return [root / "lib" / f"lib{name}.so" for name in NAMES]


def compiler_flags(root: Path) -> list[str]:
    """Return the flags with which C++ is compiled against the headers in ``root``."""
    definitions = [f"-D{name}" for name in DEFINITIONS]
    return ["-std=c++17", "-pthread", *definitions, *(f"-I{root / folder}" for folder in INCLUDES)]


def _fetch(architecture: str, into: Path, progress: cache.Progress) -> None:
    progress(f"Fetching ExecuTorch {version()} for {architecture}")
    flags = ["--quiet", "--no-input", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:"]
    flags += ["--platform", f"manylinux_2_28_{architecture}", "--dest", str(into / "wheel")]
    command = [sys.executable, "-P", "-m", "pip", "download", *flags, f"executorch=={version()}"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        raise etx.UnavailableError(
            f"pip could not fetch ExecuTorch {version()} for {architecture}. {last_line(done.stderr)}",
            "Check the network and pip's index. Offline, set PIP_FIND_LINKS to a folder that has that wheel.",
            code="deploy/no-wheel",
        )
    libraries = {path.as_posix() for path in files(Path("executorch"))}
    with zipfile.ZipFile(next((into / "wheel").glob("*.whl"))) as wheel:
        wheel.extractall(into, [n for n in wheel.namelist() if n in libraries or n.startswith("executorch/include/")])
    shutil.rmtree(into / "wheel")
