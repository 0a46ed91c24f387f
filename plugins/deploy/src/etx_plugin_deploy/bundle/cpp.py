"""``--for cpp`` writes a CMake project, with ExecuTorch's libraries for this machine and for aarch64."""

from __future__ import annotations

import platform
import re
import shlex
import sys
from pathlib import Path

import etx
from etx_plugin_deploy import cache, dtypes, libraries
from etx_plugin_deploy.bundle import chat, delegate_files, description, folder, platforms, tokenizer
from etx_plugin_deploy.bundle.description import Description
from etx_plugin_deploy.bundle.rendering import TEMPLATES, render


def check(result: etx.ExportResult) -> None:
    manifest = result.manifest
    supplied = {delegate.backend for delegate in delegate_files.needed_by(manifest)}
    if absent := [name for name in description.absent_from_phones(manifest) if name not in supplied]:
        remedy = "Use --for firmware." if description.core_of(manifest) else platforms.remedy_for(absent[0])
        raise etx.UsageError(
            f"The program needs {', '.join(absent)}, which the libraries of a C++ bundle do not have, "
            "and which no installed plugin supplies as a C++ delegate.",
            remedy
            or "Export again with an xnnpack recipe. If a plugin supplies that delegate, install it. "
            "For a microcontroller, use --for firmware.",
            code="deploy/cannot-bundle",
        )
    description.check_types(result, [name for name, entry in dtypes.BY_NAME.items() if entry.cpp], "the C++ wrapper")
    needed, installed = description.runtime_version(manifest), libraries.version()
    if _release(needed) > _release(installed):
        raise etx.UnavailableError(
            f"The program needs ExecuTorch {needed}, and the bundle would have {installed}.",
            f"Install executorch=={needed}, or export again.",
            code="deploy/cannot-bundle",
        )


def files(model: Description, progress: cache.Progress) -> folder.Files:
    found: dict[str, bytes | str | Path] = {**model.program_files(), **model.test_files("test/")}
    for delegate in model.delegates:
        found |= delegate.files
        if not delegate.units:
            description.warn(
                f"The bundle builds only for {platform.machine()}, since {delegate.backend} comes without sources.",
                code="deploy/delegate-not-linked",
            )
    talk, tokens = chat.of(model, chat.IN_CPP), None
    if talk and (tokens := tokenizer.converted(talk)):
        found["tokenizer.bin"] = tokens.content
    has_llm_kernels = any(name.startswith("llama::") for name in model.manifest["operators"])
    shared = ["program.h", "program.cpp", "self_test.h"]
    shared += ["tokenizer.h", "tokenizer.cpp", "choice.h"] if tokens else []
    found |= {f"etx/{name}": TEMPLATES / "cpp" / name for name in shared}
    found |= {
        f"etx/{name}": libraries.SOURCES / name for name in ["phone_settings.h", *["llm_kernels.cpp"] * has_llm_kernels]
    }
    found["aarch64.cmake"] = TEMPLATES / "cpp/aarch64.cmake"
    runtime, architectures = _runtime(progress)
    values = {
        **{"model": model, "chat": tokens and talk, "tokens": tokens, "has_llm_kernels": has_llm_kernels},
        **{"libraries": libraries, "architectures": architectures, "machine": platform.machine()},
    }
    found |= {
        name: render(f"cpp/{name}", **values) for name in ("CMakeLists.txt", "README.md", "model.h", "self_test.cpp")
    }
    found["app.cpp"] = render("cpp/chat.cpp" if tokens else "cpp/app.cpp", **values)
    return {**found, **runtime}


def next_step(destination: Path) -> str:
    source, build = shlex.quote(str(destination)), shlex.quote(str(destination / "build"))
    return f"cmake -S {source} -B {build} && cmake --build {build} && ctest --test-dir {build}"


def _runtime(progress: cache.Progress) -> tuple[folder.Files, list[str]]:
    """Return ExecuTorch's files for the bundle, and the processors for which it then has libraries.

    The files are copied, so that the folder builds on another machine too. One set of headers serves every processor.
    """
    found: dict[str, Path | str] = {"executorch/LICENSE": libraries.licence()}
    own, done = [platform.machine()] * (sys.platform == "linux"), list[str]()
    for architecture in dict.fromkeys([*own, "aarch64"]):
        try:
            root = libraries.folder(architecture, progress)
        except etx.UnavailableError as error:
            if not done:
                raise
            description.warn(f"The bundle has no libraries for {architecture}. {error.cause}", code="deploy/no-wheel")
            continue
        headers = [] if done else etx.files_in(root / "include")
        found |= {f"executorch/{path.relative_to(root).as_posix()}": path for path in headers}
        found |= {f"executorch/lib/{architecture}/{path.name}": path for path in libraries.files(root)}
        done.append(architecture)
    return found, done


def _release(version: str) -> list[int]:
    return list(map(int, re.findall("[0-9]+", version)[:2]))
