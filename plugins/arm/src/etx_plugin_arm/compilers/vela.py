"""Ask the installed Vela what it accepts, and run it.

It runs in a process of its own: it prints, changes the recursion limit, and can abort.
"""

from __future__ import annotations

import configparser
import csv
import importlib.util
import io
import json
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import etx

Memory = Literal["sram", "dram", "flash"]

# Flags that etx sets, and the option that takes the place of each.
_OWNED = {
    "--accelerator-config": "macs",
    "--config": "config_ini",
    "--system-config": "system_config",
    "--memory-mode": "memory_mode",
    "--optimise": "optimise",
    "--output-dir": None,
    "--output-format": None,
}


@dataclass(frozen=True)
class TensorSize:
    elements: int
    element_bytes: int


@dataclass(frozen=True)
class Compiled:
    """Vela's raw output for one partition, and its estimates.

    ``scratch_bytes`` is the arena that the runtime allocates for each call, and ``fast_scratch_bytes`` the cache in
    SRAM of an arena that is in DRAM.
    """

    npz: bytes
    flags: tuple[str, ...]
    cycles: int
    sram_bytes: int
    flash_bytes: int
    dram_bytes: int
    scratch_bytes: int
    fast_scratch_bytes: int
    scratch_in: Memory
    weights_in: Memory
    inputs: tuple[TensorSize, ...]
    outputs: tuple[TensorSize, ...]


def mac_counts(family: str) -> list[int]:
    try:
        from ethosu.vela.architecture_features import Accelerator
    except ImportError:
        raise etx.UnavailableError("Vela is not installed.", 'Run: pip install "executorch[ethos-u]"') from None
    names = [accelerator.value.rpartition("-") for accelerator in Accelerator]
    return sorted(int(macs) for name, _, macs in names if name == family)


def configuration(config_ini: str | None) -> str:
    """The text of the user's file or of one that Vela ships, in any encoding that an editor may have used."""
    package = importlib.util.find_spec("ethosu")
    folders = [Path(folder) / "config_files" for folder in (package and package.submodule_search_locations) or ()]
    places = [Path(config_ini).expanduser()] if config_ini else []
    places += [folder / (config_ini or "Arm/vela.ini") for folder in folders]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise ValueError(f"config_ini: the file {config_ini or 'Arm/vela.ini'} does not exist")
    data = path.read_bytes()
    return "\n".join(data.decode(json.detect_encoding(data), errors="replace").splitlines()) + "\n"


def check_configuration(family: str, config_ini: str | None, system_config: str, memory_mode: str) -> None:
    parser = configparser.ConfigParser()
    try:
        parser.read_string(configuration(config_ini), source=config_ini or "vela.ini")
    except configparser.Error as error:
        raise ValueError(f"config_ini: {' '.join(str(error).split())}") from None
    for kind, name in (("System_Config", system_config), ("Memory_Mode", memory_mode)):
        known = [section.partition(".")[2] for section in parser.sections() if section.startswith(f"{kind}.")]
        # Vela takes one that is named for another NPU, and estimates with the wrong memory ports.
        fitting = [item for item in known if re.findall(r"U\d5", item) in ([], [family[-3:].upper()])]
        if name not in (known if config_ini else fitting):
            raise ValueError(f"{kind.lower()}={name}: choose from {', '.join(fitting) or '(the file has none)'}")


def check_flags(flags: Sequence[str]) -> None:
    for flag in flags:
        name = flag.partition("=")[0]
        for owned, option in _OWNED.items():
            if len(name) > 2 and owned.startswith(name):  # Vela takes abbreviations.
                raise ValueError(f"etx sets {owned} itself" + (f"; use the option {option}" if option else ""))
    if flags and (done := _run(["network.tosa", *flags, "--list-config-files"])).returncode:
        raise ValueError(_complaint(done))


def compile_tosa(tosa: bytes, ini: str, flags: Sequence[str]) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="etx-vela-") as name:
        folder = Path(name)
        (folder / "out.tosa").write_bytes(tosa)
        (folder / "etx.ini").write_text(ini, encoding="utf-8")
        done = _run([*flags, "--config=./etx.ini", "--output-format=raw", "--output-dir=.", "out.tosa"], folder)
        if done.returncode or not (folder / "out_vela.npz").exists():
            raise etx.ExportError(
                f"Vela could not compile the model: {_complaint(done)}",
                "Try another NPU or memory mode, or 8-bit activations. The arm/tosa recipes need no Vela.",
                code="arm/vela-failed",
            )
        (summary,) = folder.glob("out_summary_*.csv")
        (row,) = csv.DictReader(summary.read_text(encoding="utf-8", errors="replace").splitlines())
        return _compiled((folder / "out_vela.npz").read_bytes(), row, flags)


def _compiled(npz: bytes, summary: Mapping[str, str], flags: Sequence[str]) -> Compiled:
    import numpy as np

    arrays = np.load(io.BytesIO(npz))
    sram, dram, on_chip, off_chip = (
        round(float(summary[f"{area}_memory_used"]) * 1024)
        for area in ("sram", "dram", "on_chip_flash", "off_chip_flash")
    )
    scratch, fast_scratch = int(arrays["scratch_size"]), int(arrays["scratch_fast_size"])
    inputs, outputs = (
        tuple(map(TensorSize, map(math.prod, arrays[f"{side}_shape"].tolist()), arrays[f"{side}_elem_size"].tolist()))
        for side in ("input", "output")
    )
    return Compiled(
        npz=npz,
        flags=tuple(flags),
        cycles=round(float(summary["cycles_total"])),
        sram_bytes=sram,
        # With DRAM, the weights are still stored somewhere, and Vela counts them with the arena.
        flash_bytes=on_chip + off_chip or int(arrays["weight_data"].nbytes),
        dram_bytes=dram,
        scratch_bytes=scratch,
        fast_scratch_bytes=fast_scratch,
        # An arena in DRAM leaves SRAM only its cache, which a small partition may not need.
        scratch_in="dram" if dram and (fast_scratch or not sram) else "sram",
        # Vela reports weights as on-chip flash when the memory mode keeps them in SRAM.
        weights_in="sram" if on_chip else "dram" if dram and not off_chip else "flash",
        inputs=inputs,
        outputs=outputs,
    )


def _run(arguments: Sequence[str], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-m", "ethosu.vela", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    lines = [line.strip() for line in (done.stdout + done.stderr).splitlines() if line.strip()]
    telling = [line for line in lines if re.search("error|unsupported|not supported|must ", line, re.IGNORECASE)]
    return " ".join(dict.fromkeys(telling[-3:] or lines[-1:]))[:500] or f"exit code {done.returncode}"
