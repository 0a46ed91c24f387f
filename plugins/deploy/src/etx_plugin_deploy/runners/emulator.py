"""Run the C++ runner as Arm code, under QEMU in user mode."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pydantic

import etx
from etx_plugin_deploy import cache, libraries
from etx_plugin_deploy.runners import kit, methods, proof, tools
from etx_plugin_deploy.runners.session import Launch, Session

_ARM = "aarch64"
_ANOTHER_QEMU = "Use a newer one, with -R qemu=PATH: `conda install -c conda-forge qemu-execve-aarch64` has one."


class Options(tools.Options):
    qemu: str | None = pydantic.Field(None, description="QEMU's program for aarch64 in user mode, if not the usual.")


@dataclass(frozen=True)
class _Core:
    """A core is one emulated processor.

    ``models`` maps QEMU's CPU models to their descriptions, in the order in which to try them. ``part`` is Arm's part
    number.
    """

    summary: str
    models: dict[str, str]
    part: int


_CORES = {
    "cortex-a53": _Core("A small or old phone's core, with plain NEON", {"cortex-a53": "Cortex-A53"}, 0xD03),
    "cortex-a76": _Core("A usual phone's core, with dot products and fp16", {"cortex-a76": "Cortex-A76"}, 0xD0B),
    "armv9": _Core(
        "A recent phone's core, with i8mm, and with SME if this QEMU gets it right",
        {"max": "Armv9 core with SME", "max,sme=off": "Armv9 core without SME, which this QEMU gets wrong"},
        0xD47,
    ),
}
SPECS = [etx.RunnerSpec(name, f"{core.summary}, under QEMU", Options) for name, core in _CORES.items()]


def checks(options: Options) -> list[etx.Check]:
    return tools.on_linux(tools.QEMU.check(options.qemu), tools.compiler(_ARM).check(options.compiler))


def create(name: str, options: Options, progress: cache.Progress) -> etx.Runner:
    core, qemu = _CORES[name], tools.QEMU.required(options.qemu)
    banner = tools.output_of([qemu, "--version"], f"{qemu} does not run", _ANOTHER_QEMU)
    version = found[1] if (found := re.search(r"version (\d+\.[\d.]+)", banner)) else "0"
    built = kit.built(_ARM, options.compiler, progress)
    key = f"{name}-{cache.digest(qemu, built.folder.name, repr(core), *proof.files())}"

    def launch(model: str) -> Launch:
        # The runner gets relative paths and no variables: their lengths would move its memory, and change the counts.
        kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        command = [str(qemu), "-cpu", model, "-L", str(cache.root() / key), "-U", "PATH,LD_LIBRARY_PATH"]
        title = f"The emulated {name}"
        return Launch(title, [*command, *built.command], options.timeout, built.delegate_library, built.folder, kept)

    def prove(into: Path) -> None:
        _describe_core(core, into)
        progress(f"Proving QEMU's {name} on known answers")
        faults = []
        for model in core.models:
            if not (fault := proof.fault(launch(model))):
                (into / "model").write_text(model)
                return
            faults.append(fault)
        raise etx.UnavailableError(
            f"QEMU {version} cannot be trusted as {name}. {faults[-1]}", _ANOTHER_QEMU, code="deploy/wrong-emulator"
        )

    model = (cache.made(key, prove, progress) / "model").read_text()
    note = f"It ran as Arm code on QEMU {version}'s {core.models[model]}."
    return methods.runner(name, launch(model), note, functools.partial(_counted, launch(model), version))


def _describe_core(core: _Core, root: Path) -> None:
    """Write the files by which XNNPACK chooses its kernels. An older QEMU would show it the host's."""
    lines = ["processor\t: 0", "CPU implementer\t: 0x41", "CPU architecture: 8", "CPU variant\t: 0x0"]
    lines += [f"CPU part\t: {core.part:#x}", "CPU revision\t: 0", ""]
    files = {"proc/cpuinfo": "\n".join(lines)}
    files |= {f"sys/devices/system/cpu/{name}": "0" for name in ("possible", "present", "online")}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def _counted(
    launch: Launch, version: str, program: bytes, name: str, inputs: list[Any], threads: int, seconds: float
) -> dict[str, Any]:
    if threads > 1:
        raise etx.UsageError("Instructions are counted on one thread.", "Drop --threads.")
    try:
        session = Session(with_counter(launch, version))
    except etx.RunError as error:
        raise etx.UnavailableError(
            f"QEMU {version} cannot count instructions. {error.cause}",
            "Use a QEMU that takes plugins, as Debian's qemu-user and conda-forge's do. A static one does not.",
            code="deploy/wrong-emulator",
        ) from error
    try:
        session.load(program, [name], False, threads)
        marks = [int(mark) for mark in re.findall(r"^etx mark (\d+)$", session.count(name, inputs), re.MULTILINE)]
    finally:
        session.close()
    # The runner first goes through a loop that is known to be 2,000 instructions longer the second time.
    if len(marks) != 6 or (marks[3] - marks[2]) - (marks[1] - marks[0]) != 2000:
        raise etx.UnavailableError(f"QEMU {version} counts wrongly.", _ANOTHER_QEMU, code="deploy/wrong-emulator")
    return {
        "instructions": marks[5] - marks[4],
        "note": "Instructions are not times: they leave out caches, and what a core does at once.",
    }


def with_counter(launch: Launch, version: str) -> Launch:
    qemu, *rest = launch.command
    return replace(launch, command=[qemu, "-plugin", str(_counter(version)).replace(",", ",,"), *rest])


def _counter(version: str) -> Path:
    compiler, source = tools.C_COMPILER.required(), libraries.SOURCES / "counter.c"
    # QEMU 9 took the first version of the interface away, and left what the counter uses as it was.
    interface = f"-DINTERFACE={1 if int(version.partition('.')[0]) < 9 else 2}"

    def build(into: Path) -> None:
        command: list[str | Path] = [compiler, "-O2", "-shared", "-fPIC", interface, source, "-o", into / "counter.so"]
        tools.output_of(command, "The counter of instructions could not be built", f"Check {compiler}.")

    name = f"counter-{cache.digest(compiler, interface, source.read_text())}"
    return cache.made(name, build, lambda step: None) / "counter.so"
