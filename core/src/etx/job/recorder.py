"""Where the steps say what they are doing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from etx.errors import boundary
from etx.progress.pace import Pace

if TYPE_CHECKING:
    from torch.export import ExportedProgram


@dataclass(frozen=True)
class Recorder:
    """``progress`` is told each step's name. With ``debug``, ``files`` gathers what goes into the debug folder.

    With ``keeps_stages``, a method keeps a copy of each graph, for verification to find the step that is to blame.
    """

    debug: bool
    keeps_stages: bool
    progress: Callable[[str], None] = lambda step: None
    files: dict[str, bytes] = field(default_factory=dict)
    _pace: Pace = field(default_factory=Pace, repr=False, compare=False)

    def advance(self, step: str, done: int, total: int) -> None:
        """Say that ``done`` of the ``total`` parts of ``step`` are finished. ``progress`` gets the time left too."""
        self.progress(self._pace.describe(step, done, total))

    def dump(self, label: str, step: str, program: ExportedProgram, validate: bool = True) -> None:
        """In debug mode, keep the graph's text and then check the graph."""
        if not self.debug:
            return
        name = "".join(char if char.isalnum() or char in "-_" else "-" for char in label)
        self.files[f"{len(self.files):02}-{name}.txt"] = str(program).encode()
        with boundary(f"The graph is invalid after {step}", "Skip or correct that step.", code="invalid-graph"):
            program.graph.lint()
            if validate:
                program.validate()
