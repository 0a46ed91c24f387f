"""Build the C++ runner for a processor, into a folder that has all that it needs."""

from __future__ import annotations

import functools
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import etx
from etx_plugin_deploy import cache, delegates, libraries
from etx_plugin_deploy.runners import tools

_LOADERS = {"aarch64": "ld-linux-aarch64.so.1", "x86_64": "ld-linux-x86-64.so.2"}
# With the compiler's own, the runner does not depend on which C library a board has.
_SYSTEM_LIBRARIES = ["libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "libstdc++.so.6", "libgcc_s.so.1"]
_UNITS = ["runner.cpp", "llm_kernels.cpp"]


@dataclass(frozen=True)
class Kit:
    """A kit is the built runner with its libraries, and the compiler that built it."""

    folder: Path
    architecture: str
    compiler: Path

    @property
    def command(self) -> list[str]:
        """The command starts the runner in ``folder``, or in a copy of it on any Linux of that processor."""
        return [f"system/{_LOADERS[self.architecture]}", "--library-path", "system", "./runner"]

    def delegate_library(self, backend: str) -> bytes | None:
        """Return a plugin's delegate as a shared library for this kit's processor, or None if there can be none."""
        if not (delegate := delegates.find(backend)):
            return None
        if delegate.library and self.architecture == platform.machine():
            return delegate.library.read_bytes()
        if not delegate.source_folder:
            return None
        name = f"delegate-{cache.digest(self.folder.name, *delegate.files)}"
        folder = cache.made(name, functools.partial(self._build_delegate, delegate), lambda step: None)
        return (folder / "delegate.so").read_bytes()

    def _build_delegate(self, delegate: delegates.Supplied, into: Path) -> None:
        root = libraries.folder(self.architecture, lambda step: None)
        flags = [*libraries.compiler_flags(root), f"-I{delegate.source_folder}"]
        flags += ["-O2", "-shared", "-fPIC", "-Wl,--no-undefined", f"-L{self.folder}"]
        tools.output_of(
            [self.compiler, *flags, *delegate.units, "-lexecutorch", "-o", into / "delegate.so"],
            f"{delegate.backend} could not be built for {self.architecture}",
            f"The sources in {delegate.source_folder} must build with nothing but ExecuTorch and the standard library.",
        )


def built(architecture: str, given_compiler: str | None, progress: cache.Progress) -> Kit:
    """Return the kit for a processor. It is built on first use, and then kept in the cache."""
    compiler = tools.compiler(architecture).required(given_compiler)
    sources = [path.read_text() for path in etx.files_in(libraries.SOURCES)]
    name = f"runner-{libraries.version()}-{architecture}-{cache.digest(compiler, *sources)}"
    folder = cache.made(name, functools.partial(_build, architecture, compiler, progress), progress)
    return Kit(folder, architecture, compiler)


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
    flags = [*libraries.compiler_flags(root), "-O1"]
    objects = [into / f"{unit}.o" for unit in _UNITS]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda path: call(*flags, "-c", libraries.SOURCES / path.stem, "-o", path), objects))
    for library in libraries.files(root):
        shutil.copyfile(library, into / library.name)
    # The kernels and the backend register themselves, so no symbol would keep their libraries linked.
    linked = ["-Wl,--no-as-needed", *(f"-l{name}" for name in libraries.NAMES), "-Wl,-rpath,$ORIGIN"]
    call(*objects, "-pthread", f"-L{into}", *linked, "-ldl", "-o", into / "runner")
    for path in objects:
        path.unlink()
    (into / "system").mkdir()
    for name in (_LOADERS[architecture], *_SYSTEM_LIBRARIES):
        if (found := Path(call(f"-print-file-name={name}"))).is_absolute():
            shutil.copy(found, into / "system" / name)
