"""The steps report their progress and their debug files to a ``Recorder``."""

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
    """A recorder passes each step's name to ``progress``. With ``debug``, it collects the debug folder's ``files``.

    With ``keeps_stages``, a method keeps a copy of each graph, so that verification can find the step at fault.
    """

    debug: bool
    keeps_stages: bool
    progress: Callable[[str], None] = lambda step: None
    files: dict[str, bytes] = field(default_factory=dict)
    _pace: Pace = field(default_factory=Pace, repr=False, compare=False)

    def advance(self, step: str, done: int, total: int) -> None:
        """Report that ``done`` of the ``total`` parts of ``step`` are finished, with an estimate of the time left."""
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
