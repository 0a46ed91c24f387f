"""Decide where a program may be saved. It may replace a program and its manifest, and nothing else."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from etx.program import manifest as manifests
from etx.program import side_files
from etx.program.saving import guard

_HEADER_BYTES = 8


def choose(given: guard.Place, model: str = "", inputs: Iterable[guard.Place | None] = ()) -> Path:
    """Return the checked path of the program. If ``given`` is a folder, the MODEL string ``model`` names the file."""
    source, _, last = model.rpartition(":")
    path, inputs = guard.file_in(given, f"{_file_stem(source, last)}.pte"), [model, source, *inputs]
    guard.check_file(path, "an ExecuTorch program", _is_program, inputs)
    guard.check_file(manifests.path_for(path), "a program's manifest", lambda _: _has_manifest(path), inputs)
    if (folder := side_files.folder_for(path)).exists() and not folder.is_symlink():
        guard.check_folder(folder)
    return path


def _file_stem(source: str, last: str) -> str:
    """Return a file stem: ``digits`` for demo:digits, ``Name`` for hf:org/Name, ``kws-small`` for kws.py:small."""
    name = f"{Path(source).stem}-{last}" if source.endswith(".py") else Path(last).name.removesuffix(".pt2")
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"


def _header(path: Path, size: int = _HEADER_BYTES) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _is_program(path: Path) -> bool:
    """Tell whether the file is an ExecuTorch program.

    A damaged program counts too, if it is cut short within its header or has the size that its manifest gives.
    """
    if len(header := _header(path)) < _HEADER_BYTES:
        return path.suffix == ".pte"
    size = (side_files.unchecked_manifest(path) or {}).get("bytes")
    return bool(re.fullmatch(rb"ET[0-9]{2}", header[4:])) or size == path.stat().st_size


def _has_manifest(program: Path) -> bool:
    """Tell whether the program has a manifest. A damaged one counts if it is beside a program and starts like one."""
    if side_files.unchecked_manifest(program) is not None:
        return True
    return program.is_file() and bool(re.match(rb'\{\s*"format": ?[0-9]', _header(manifests.path_for(program), 32)))


def check_side_files(program: Path, files: Mapping[str, bytes]) -> None:
    """Refuse to replace a file that the user has put among the side files of the existing program."""
    folder = side_files.folder_for(program)
    if folder.is_symlink() or side_files.unchecked_manifest(program) is None:
        return
    for name in files.keys() - side_files.listed_for(program).keys():
        guard.check_file(folder / name, "a side file", lambda path: path.read_bytes() == files[path.name])
