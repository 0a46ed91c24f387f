"""Find, check and load the two native modules that are built against Samsung's SDK."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import warnings
from pathlib import Path

import etx

_PACKAGE = "executorch.backends.samsung.python"
_MODULES = ("PyEnnWrapperAdaptor", "PyGraphWrapperAdaptor")
_ROOT = "EXYNOS_AI_LITECORE_ROOT"
_IMPORT = f"import sys; sys.path.insert(0, sys.argv[1]); import {', '.join(_MODULES)}"


def executorch_folder() -> Path:
    """ExecuTorch's Samsung backend, found without importing it."""
    return Path(str(importlib.metadata.distribution("executorch").locate_file("executorch/backends/samsung")))


def folder(given: Path | None) -> Path:
    """An ExecuTorch that was built from source has the modules in its own package."""
    named = given or os.environ.get("ETX_SAMSUNG_NATIVE_DIR")
    return Path(named).expanduser().absolute() if named else executorch_folder() / "python"


def checks(given: Path | None) -> list[etx.Check]:
    """Each step of the setup. Once the modules load, the steps that lead there no longer matter."""
    modules = _modules(folder(given))
    if modules.ok:
        return [modules]
    root = os.environ.get(_ROOT)
    libraries = Path(root or f"${_ROOT}") / "lib" / "x86_64-linux"
    searched = [Path(entry).resolve() for entry in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if entry]
    is_searched = libraries.resolve() in searched
    sdk = f"{_ROOT} is not set" if not root else str(root) if libraries.is_dir() else f"{libraries} does not exist"
    return [
        etx.Check(
            "Exynos AI LiteCore SDK",
            libraries.is_dir(),
            sdk,
            f"1. Get the Exynos AI LiteCore SDK from Samsung's developer site, and set {_ROOT} to its folder.",
        ),
        etx.Check(
            "SDK libraries",
            is_searched,
            "on LD_LIBRARY_PATH" if is_searched else "not on LD_LIBRARY_PATH",
            f"2. Add ${_ROOT}/lib/x86_64-linux to LD_LIBRARY_PATH.",
        ),
        modules,
    ]


def _modules(place: Path) -> etx.Check:
    name = "ENN native modules"
    remedy = (
        f"3. In a checkout of ExecuTorch {importlib.metadata.version('executorch')}, with this Python, run "
        "backends/samsung/build.sh -b x86_64, and give -O native_dir=CHECKOUT/backends/samsung/python.\n"
        "Meanwhile, samsung/preview-a8w8 shows the accuracy with no SDK."
    )
    missing = [module for module in _MODULES if not importlib.machinery.PathFinder.find_spec(module, [str(place)])]
    if missing:
        where = "" if place == executorch_folder() / "python" else f" in {place}"
        return etx.Check(name, False, f"{' and '.join(missing)} not found for this Python{where}", remedy)
    # In a child, because a native module that does not fit can abort the process.
    command = [sys.executable, "-P", "-c", _IMPORT, str(place)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        said = done.stderr.strip().splitlines()[-1:] or [f"exit code {done.returncode}"]
        return etx.Check(name, False, f"they do not load: {said[0][:200]}", remedy)
    return etx.Check(name, True, str(place))


def load(given: Path | None) -> None:
    """Make the folder the package from which ExecuTorch imports them. Adding it to a search path is not enough."""
    place = str(folder(given))
    if (known := sys.modules.get(_PACKAGE)) is None:
        spec = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
        spec.submodule_search_locations = [place]
        package = sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        vars(importlib.import_module(_PACKAGE.rpartition(".")[0]))["python"] = package
    elif place not in known.__path__:
        message = f"This process has the ENN modules from {next(iter(known.__path__))} already, and keeps them."
        warnings.warn(message, etx.EtxWarning, stacklevel=2)
