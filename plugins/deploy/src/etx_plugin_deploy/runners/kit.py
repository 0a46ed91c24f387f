"""Build the C++ runner for a processor, into a folder that has all that it needs."""

from __future__ import annotations

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import etx
from etx_plugin_deploy import cache, libraries
from etx_plugin_deploy.runners import tools

_LOADERS = {"aarch64": "ld-linux-aarch64.so.1", "x86_64": "ld-linux-x86-64.so.2"}
# With the compiler's own, the runner does not depend on which C library a board has.
_SYSTEM_LIBRARIES = ["libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "libstdc++.so.6", "libgcc_s.so.1"]
_UNITS = ["runner.cpp", "llm_kernels.cpp"]


@dataclass(frozen=True)
class Kit:
    folder: Path
    architecture: str

    @property
    def command(self) -> list[str]:
        """To run in ``folder``, or in a copy of it on any Linux of that processor."""
        return [f"system/{_LOADERS[self.architecture]}", "--library-path", "system", "./runner"]


def built(architecture: str, given_compiler: str | None, progress: cache.Progress) -> Kit:
    compiler = tools.compiler(architecture).required(given_compiler)
    sources = [path.read_text() for path in sorted(libraries.SOURCES.iterdir())]
    name = f"runner-{libraries.version()}-{architecture}-{cache.digest(compiler, *sources)}"
    return Kit(cache.made(name, functools.partial(_build, architecture, compiler, progress), progress), architecture)


def _build(architecture: str, compiler: Path, progress: cache.Progress, into: Path) -> None:
    remedy = f"Check {compiler}, or name another with -R compiler=PATH."

    def call(*arguments: str | Path) -> str:
        return tools.output_of([compiler, *arguments], f"The runner for {architecture} could not be built", remedy)

    if not (target := call("-dumpmachine")).startswith(architecture):
        raise etx.UnavailableError(
            f"The compiler builds for {target or 'nothing'}, not for {architecture}.",
            remedy,
            code="deploy/build-failed",
        )
    root = libraries.folder(architecture, progress)
    progress(f"Building the runner for {architecture}, on its first use")
    flags = ["-std=c++17", "-O1", "-pthread", *(f"-D{name}" for name in libraries.DEFINITIONS)]
    flags += [f"-I{root / folder}" for folder in libraries.INCLUDES]
    objects = [into / f"{unit}.o" for unit in _UNITS]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda path: call(*flags, "-c", libraries.SOURCES / path.stem, "-o", path), objects))
    for library in libraries.files(root):
        shutil.copyfile(library, into / library.name)
    # The kernels and the backend register themselves, so no symbol would keep their libraries linked.
    linked = ["-Wl,--no-as-needed", *(f"-l{name}" for name in libraries.NAMES), "-Wl,-rpath,$ORIGIN"]
    call(*objects, "-pthread", f"-L{into}", *linked, "-o", into / "runner")
    for path in objects:
        path.unlink()
    (into / "system").mkdir()
    for name in (_LOADERS[architecture], *_SYSTEM_LIBRARIES):
        if (found := Path(call(f"-print-file-name={name}"))).is_absolute():
            shutil.copy(found, into / "system" / name)
