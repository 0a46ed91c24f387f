"""Import the function that the user named."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from etx.errors import UsageError, boundary, suggest

_FORMS = "Write file.py:function or package.module:function."


def find_function(text: str, forms: str = _FORMS, code: str = "bad-model") -> Any:
    """Return the callable that ``file.py:name`` or ``package.module:name`` names. ``forms`` is a remedy for errors."""
    place, _, name = text.rpartition(":")
    if not place or not name:
        raise UsageError(f"{text} does not name a function.", forms, code=code)
    found: Any = _import_file(Path(place), code) if place.endswith(".py") else _import_module(place, forms, code)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key, value in inspect.getmembers(found, callable) if not key.startswith("_")]
            remedy = suggest(part, known, "Name a function that it defines.")
            raise UsageError(f"{place} has no {name}.", remedy, code=code)
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"{text} is a {type(found).__name__}.", "Name a function.", code=code)
    return found


def _import_file(path: Path, code: str) -> ModuleType:
    must_exist(path)
    path = path.resolve()
    _add_to_import_path(path.parent)  # The file can then import its neighbours, as a script can.
    name = path.stem
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with boundary(
        f"{path.name} could not be imported", "Correct it, so that Python can run it.", UsageError, code=code
    ):
        spec.loader.exec_module(module)
    return module


def _import_module(name: str, forms: str, code: str) -> ModuleType:
    _add_to_import_path(Path.cwd())
    with boundary(f"{name} could not be imported", "Correct it, so that Python can import it.", UsageError, code=code):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise UsageError(
                f"{name} is neither a Python module nor an installed plugin's scheme.", forms, code=code
            ) from None


def _add_to_import_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def must_exist(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"The file {path} does not exist.", "Check the path.", code="missing-file")
