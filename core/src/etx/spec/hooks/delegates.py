"""These hooks run the backends that ExecuTorch's wheel does not have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etx.spec.hooks.markers import hookspec


@dataclass(frozen=True, kw_only=True)
class Delegate:
    """A backend's side in ExecuTorch's runtime, which registers itself when it is loaded or linked.

    ``library`` is a shared library for this machine and the installed ExecuTorch. ``source_folder`` holds the ``.cpp``
    and ``.cc`` files with their headers, from which the delegate can be built for any processor.
    ``android_libraries`` are the Maven coordinates that replace ExecuTorch's Android library with one that has it.
    """

    library: Path | None = None
    source_folder: Path | None = None
    android_libraries: Sequence[str] = ()


@hookspec
def get_delegate(backend: str) -> Delegate | None:
    """Return your delegate if ``backend`` is its id, and otherwise None. It is asked only if a runtime lacks that id.

    ``return etx.Delegate(library=LIBRARY, source_folder=SOURCES) if backend == "AcmeBackend" else None``
    """


@hookspec
def interpret_methods(program: bytes, methods: Sequence[str], shares_state: bool, backends: Mapping[str, Any]) -> Any:
    """Return each method's function, by name, for an ``etx.simulator``. Only the built-in plugins are asked."""
