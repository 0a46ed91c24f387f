"""One method of the program, on its way through the pipeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from etx import graphs
from etx.data.samples import Sample
from etx.errors import boundary
from etx.job import Job
from etx.signature import Signature
from etx.specs import Model

Function = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Source:
    """A method as the user gave it, with the user's choices already laid over the model's own."""

    name: str
    model: Model
    dynamic_shapes: Any = None


@dataclass(kw_only=True)
class Method:
    """From capture on, ``program`` takes and returns flat tuples of tensors; ``signature`` has the rest."""

    name: str
    model: Model
    signature: Signature
    program: ExportedProgram
    example: list[torch.Tensor]
    # Builds the float model that the program must match, in its initial state.
    reference: Callable[[], Function]
    # Buffers that the method writes to.
    state: frozenset[str] = frozenset()
    # Sizes of dynamic axes, by axis name, for which something that tracing assumed does not hold.
    suspect_sizes: list[dict[str, int]] = field(default_factory=list)
    # The graph after each step that changed it, so that a wrong result can be traced to the step that caused it.
    stages: list[tuple[str, ExportedProgram]] = field(default_factory=list)
    # The quantized graph, which PyTorch can run: it has the quantization loss and no lowering fault.
    simulation: ExportedProgram | None = None
    # What calibration ran on, and its first samples: an iterator cannot be read again for verification.
    calibrated_on: str | None = None
    calibration_count: int = 0
    kept_samples: list[Sample] = field(default_factory=list)
    held_out: list[Sample] = field(default_factory=list)
    # Whether the quantizer was shown a layer that it is expected to take. Later passes may add ones that it is not.
    has_layers: bool = False

    def reached(self, job: Job, step: str, program: ExportedProgram) -> None:
        """Record the graph that ``step`` gave."""
        self.program = program
        check_and_keep(job, f"{self.name}-{step}", step, program)
        if job.request.verify and not (self.stages and graphs.are_alike(self.stages[-1][1], program)):
            with boundary(f"The graph is invalid after {step}"):
                self.stages.append((step, graphs.copied(program)))


def check_and_keep(job: Job, label: str, step: str, program: ExportedProgram, validate: bool = True) -> None:
    """In debug mode, keep the graph's text and then check the graph."""
    if not job.debug:
        return
    name = "".join(char if char.isalnum() or char in "-_" else "-" for char in label)
    job.debug_files[f"{len(job.debug_files):02}-{name}.txt"] = str(program).encode()
    with boundary(f"The graph is invalid after {step}", "Skip or correct that step."):
        program.graph.lint()
        if validate:
            program.validate()
