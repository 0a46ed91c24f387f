"""Count the instructions of what the tools built, as Arm code under QEMU.

QEMU takes 10 ns for a multiplication, and so most of a day for the whole table. No kernel branches on a product, so a
count is taken with copies of the libraries in which the matrix kernels' multiply-adds are ``nop``. ``exact`` runs them.
"""

from __future__ import annotations

import functools
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import etx
from etx_plugin_deploy.runners import emulator

CORES = ("cortex-a53", "cortex-a76", "armv9")
_NOP = 0xD503201F
# The mask and the value of each encoding.
_MULTIPLY_ADDS = {
    "fmla by element": (0xBF80F400, 0x0F801000),
    "fmla by element, in half precision": (0xBFC0F400, 0x0F001000),
    "smlal by element": (0x9F00F400, 0x0F002000),
    "sdot by element": (0x9FC0F400, 0x0F80E000),
    "sdot": (0x9FE0FC00, 0x0E809400),
    "smmla": (0xDFE0FC00, 0x4E80A400),
    "fmopa": (0xFFE0001C, 0x80800000),
    "fmopa in half precision": (0xFFE0001C, 0x81A00000),
    "smopa": (0xFEC0001C, 0xA0800000),
}
_KERNELS = (
    "libexecutorch_backend_xnnpack.so",
    "onnxruntime_pybind11_state*",
    "libpywrap_litert_common.so",
    "libLiteRt.so",
)


@dataclass(frozen=True)
class Counter:
    """``python`` is a conda environment for aarch64 that has the peers. ``folder`` is for the copies."""

    python: Path
    folder: Path
    qemu: str | None = None

    def count(self, path: Path, sample: Any, core: str, exact: bool = False) -> int:
        measure: Any = runner(core, self.qemu).measure
        launch, version = measure.args
        if path.suffix == ".pte":
            import torch

            launch = launch if exact else replace(launch, folder=self._without_products(launch.folder))
            inputs = [torch.as_tensor(array) for array in sample]
            return measure.func(launch, version, path.read_bytes(), "forward", inputs, 1, 0)["instructions"]
        python = self.python if exact else self._without_products(self.python)
        launch = emulator.with_counter(launch, version)
        loader = launch.command[: launch.command.index("--library-path") + 1]
        libraries = f"{python / 'lib'}:{_system_libraries()}"
        with tempfile.NamedTemporaryFile(suffix=".npz") as stored:
            np.savez(stored.name, *sample)
            guest = [python / "bin/python3", Path(__file__).with_name("guest.py"), path.resolve(), stored.name]
            ran = subprocess.run(
                [*loader, libraries, *guest], cwd=launch.folder, env=launch.variables, capture_output=True, check=True
            )
        start, end = map(int, re.findall(rb"^etx mark (\d+)$", ran.stderr, re.MULTILINE))
        return end - start

    def _without_products(self, source: Path) -> Path:
        copy = self.folder.resolve() / f"{source.name}-without-products"
        if not copy.exists():
            unfinished = shutil.copytree(source, copy.with_name(f"{copy.name}.new"), symlinks=True, dirs_exist_ok=True)
            for library in (path for pattern in _KERNELS for path in unfinished.rglob(pattern)):
                _drop_products(library)
            unfinished.rename(copy)
        return copy


@functools.cache
def runner(core: str, qemu: str | None) -> etx.Runner:
    return etx.get_runner(f"deploy/{core}", qemu=qemu, timeout=3600)


def _system_libraries() -> Path:
    found = subprocess.check_output(["aarch64-linux-gnu-g++", "-print-file-name=libc.so.6"], text=True)
    return Path(found.strip()).resolve().parent


def _drop_products(library: Path) -> None:
    sections = subprocess.check_output(["aarch64-linux-gnu-objdump", "-h", library], text=True)
    size, _, _, offset = (int(field, 16) for field in sections.partition(" .text ")[2].split()[:4])
    code = np.memmap(library, np.uint32, "r+", offset, size // 4)
    for mask, value in _MULTIPLY_ADDS.values():
        code[code & mask == value] = _NOP
    code.flush()
