"""The parts of a key that need no torch: the request, the files that it names, and the installed tools."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.util
import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etx.data import folders
from etx.job.plan import active_plugins
from etx.job.request import Request
from etx.registry import catalog, discovery
from etx.registry.active import ActivePlugins
from etx.spec.options import parse_options

# The beginnings of the environment variables that the libraries read.
_VARIABLES = ("TORCH", "PYTORCH", "EXECUTORCH", "ET_", "ETX_", "LD_LIBRARY_PATH", "LD_PRELOAD", "OMP_")
# These change no export: what a shell sets for each command and folder, how idle threads wait, and the cache's own.
_NEVER_IN_THE_KEY = re.compile(r"_|SHLVL|PWD|OLDPWD|OMP_WAIT_POLICY|ETX_CACHE_.*")
# A plugin may ship a whole SDK, which would take too long to read for each export.
_LARGE_BYTES = 1 << 22


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()


def of_file(path: Path | str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def _files(path: Path) -> list[Path]:
    found = folders.files_in(path, hidden=True) if path.is_dir() else [path]
    return [file for file in found if file.is_file() and "__pycache__" not in file.parts]


def of_path(path: Path) -> list[Any]:
    return [path.name, *((str(file.relative_to(path)), of_file(file)) for file in _files(path))]


def is_plain(model: str) -> bool:
    """Whether the model is data, and not code that could give anything."""
    return model.lower().endswith(".pt2") or model.startswith("demo:")


def of_plain_inputs(request: Request) -> str:
    model = of_file(request.model) if request.model.lower().endswith(".pt2") else request.model
    return digest(model, [path and of_path(path) for path in (request.calibration, request.evaluation)])


def of_settings(request: Request) -> str:
    """Every field but the model and the samples, so that a new one is in the key without being listed here."""
    entry = catalog.find_recipe(request.recipe)
    options = parse_options(entry.name, entry.spec.options, request.options)
    values = options.model_dump()
    fields = {field.name: getattr(request, field.name) for field in dataclasses.fields(request)}
    fields |= {"model": None, "calibration": None, "evaluation": None, "recipe": entry.name, "options": values}
    del fields["destination"], fields["use_cache"]
    functions = [name.rpartition(":")[0] for name in (*request.metrics, *request.max_drop)]
    named = list(_named_files([values, [place for place in functions if place.endswith(".py")]]))
    return digest(fields, named, entry.checks(options), _of_tools(), _of_environment(active_plugins(request)))


def _named_files(value: Any) -> Iterator[Any]:
    """What an option names may be read by a backend's compiler, in another process."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _named_files(item)
    elif isinstance(value, str | os.PathLike):
        for text in {str(value), str(value).partition("=")[2]} - {""}:
            if os.path.isfile(text):
                yield of_file(text)
            elif os.path.isdir(text) and not Path.cwd().is_relative_to(Path(text).resolve()):
                yield [(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in _files(Path(text))]


def _of_tools() -> list[Any]:
    """Each distribution with the checksums that pip recorded, and the source of etx and its plugins."""
    records = {item for place in sys.path if os.path.isdir(place) for item in Path(place).glob("*.*-info")}
    installed = sorted((item.name, of_file(item / "RECORD") or "") for item in records)
    entries = [entry for claims in discovery.entry_points().values() for entry in claims]
    sources = hashlib.sha256()
    for package in sorted({"etx", "etx_builtins", *(entry.module.partition(".")[0] for entry in entries)}):
        spec = importlib.util.find_spec(package)
        for place in (spec.submodule_search_locations or [spec.origin or os.devnull]) if spec else ():
            for file in _files(Path(place)):
                status = file.stat()
                is_large = status.st_size > _LARGE_BYTES
                content = repr((status.st_size, status.st_ctime_ns)).encode() if is_large else file.read_bytes()
                sources.update(f"{package}/{file.relative_to(place)} {len(content)}".encode() + content)
    return [installed, [repr(entry) for entry in entries], sources.hexdigest(), sys.version, platform.machine()]


def _of_environment(plugins: ActivePlugins) -> dict[str, str]:
    """Take the variables that the libraries and the active plugins read, or all if a plugin does not list its own."""
    listed = [plugin.call("get_environment_variables") for plugin in plugins.chosen]
    names = {name for own in listed for name in own or ()}
    beginnings = (*_VARIABLES, *(plugin.name.upper().replace("-", "_") for plugin in plugins.chosen))
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if (None in listed or name in names or name.startswith(beginnings)) and not _NEVER_IN_THE_KEY.fullmatch(name)
    }
