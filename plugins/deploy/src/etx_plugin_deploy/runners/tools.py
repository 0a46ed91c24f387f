"""Find the system programs that the runners need, and say how to install a missing one."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pydantic

import etx


class Options(etx.Options):
    compiler: str | None = pydantic.Field(None, description="The C++ compiler for that processor, if not the usual.")
    timeout: float = pydantic.Field(
        600, gt=0, le=1e6, description="Seconds for loading or for one call, after which the runner counts as hung."
    )


@dataclass(frozen=True)
class Tool:
    title: str
    names: Sequence[str]
    debian: str
    conda: str

    def find(self, given: str | None = None) -> Path | None:
        names = [os.path.expanduser(given)] if given else self.names
        return next((Path(found).absolute() for name in names if (found := shutil.which(name))), None)

    def check(self, given: str | None = None) -> etx.Check:
        found = self.find(given)
        missing = f"{given} is not a program." if given else f"{self.names[0]} is not on PATH."
        remedy = f"Install it: `apt install {self.debian}`, or `conda install -c conda-forge {self.conda}`."
        return etx.Check(self.title, bool(found), str(found) if found else missing, remedy)

    def required(self, given: str | None = None) -> Path:
        if found := self.find(given):
            return found
        check = self.check(given)
        raise etx.UnavailableError(f"The {self.title} is missing: {check.detail}", check.remedy)


QEMU = Tool(
    "Arm emulator", ["qemu-aarch64", "qemu-execve-aarch64", "qemu-aarch64-static"], "qemu-user", "qemu-execve-aarch64"
)
SSH = Tool("ssh client", ["ssh"], "openssh-client", "openssh")
C_COMPILER = Tool("C compiler", ["cc", "gcc", "clang"], "gcc", "gcc")


def compiler(architecture: str) -> Tool:
    if architecture == platform.machine():
        return Tool("C++ compiler", ["g++", "c++", "clang++", f"{architecture}-conda-linux-gnu-g++"], "g++", "gxx")
    return Tool(
        f"C++ compiler for {architecture}",
        [f"{architecture}-linux-gnu-g++", f"{architecture}-conda-linux-gnu-g++"],
        f"g++-{architecture.replace('_', '-')}-linux-gnu",
        f"gxx_linux-{architecture.replace('x86_', '')} sysroot_linux-{architecture.replace('x86_', '')}=2.28",
    )


def on_linux(*checks: etx.Check) -> list[etx.Check]:
    if sys.platform == "linux":
        return list(checks)
    return [etx.Check("Linux", False, f"this is {sys.platform}.", "Run etx on Linux, or in a container.")]


def output_of(command: Sequence[str | Path], what: str, remedy: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False)
    except OSError as error:
        raise etx.UnavailableError(f"{what}: {error}.", remedy, code="deploy/build-failed") from error
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit code {done.returncode}"]
        reason = next((line for line in lines if "error" in line or "undefined" in line), lines[-1])
        raise etx.UnavailableError(f"{what}: {reason.strip()[-400:]}", remedy, code="deploy/build-failed")
    return done.stdout.strip()
