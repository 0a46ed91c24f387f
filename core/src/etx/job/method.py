"""One method of the program, on its way through the pipeline."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram

from etx.data.samples import Sample
from etx.errors import boundary
from etx.graph import programs
from etx.graph.control_flow import ControlFlow
from etx.job.group import Function as Function
from etx.job.group import MethodGroup
from etx.job.recorder import Recorder
from etx.job.request import DynamicAxis, InputShape
from etx.program.signature import Signature
from etx.spec.extensions import OutputAligner
from etx.spec.records import Model

# The two ways in which a layer can be more precise than with a calibrated range.
DYNAMIC, FLOAT = "dynamic", "float"


@dataclass(frozen=True)
class MethodSource:
    """A method as the user gave it, with the user's choices already laid over the model's own."""

    name: str
    model: Model
    dynamic_shapes: Any = None
    input_shapes: Sequence[InputShape] = ()
    dynamic_axes: Sequence[DynamicAxis] = ()
    group: MethodGroup = field(default_factory=MethodGroup)


@dataclass(frozen=True)
class StageGraph:
    """The graph as a step left it. ``pass_name`` is set if the step is a named pass."""

    step: str
    program: ExportedProgram
    pass_name: str | None = None

    def start(self, has_state: bool) -> Function:
        """The graph as a function in PyTorch, in its initial state. One with no state need not be made again."""
        return programs.eager(self.program) if has_state else self._function

    @functools.cached_property
    def _function(self) -> Function:
        return programs.eager(self.program)


@dataclass(frozen=True)
class PassReport:
    """What one run of a named pass did, as ``PassResult`` has it."""

    name: str
    status: str
    declined: Sequence[str]


@dataclass(frozen=True)
class Calibration:
    """What ranges were measured on. Samples for verification are kept, because an iterator cannot be read again."""

    source: str
    count: int = 0
    first_samples: Sequence[Sample] = ()
    held_out: Sequence[Sample] = ()
    # Made-up inputs that real use may bring, and of which the samples have none.
    probes: Sequence[Sample] = ()


@dataclass(frozen=True, kw_only=True)
class Method:
    """From capture on, ``program`` takes and returns flat tuples of tensors; ``signature`` has the rest.

    A step returns a new method, and may have edited the old one's program.
    """

    name: str
    model: Model
    signature: Signature
    program: ExportedProgram
    example: list[torch.Tensor]
    # Builds the float model that the program must match, in its initial state.
    reference: Callable[[], Function]
    # Buffers that the method writes to.
    state: frozenset[str] = frozenset()
    # Those of them that it writes back unchanged until it is lowered, because another method writes to them.
    only_read: frozenset[str] = frozenset()
    group: MethodGroup = field(default_factory=MethodGroup)
    # Sizes of dynamic axes, by axis name, that break a shape guard from tracing.
    suspect_sizes: Sequence[dict[str, int]] = ()
    # The graph after each step that changed it, so that a wrong result can be traced to the step that caused it.
    stages: tuple[StageGraph, ...] = ()
    pass_reports: tuple[PassReport, ...] = ()
    calibration: Calibration | None = None
    # The quantized graph, which PyTorch can run: it has the quantization loss and no lowering fault.
    simulation: ExportedProgram | None = None
    # Whether the quantizer was shown a layer that it is expected to take. Later passes may add ones that it is not.
    has_layers: bool = False
    # For a saved program that is checked again. Of its graphs, only the model's own can be had.
    is_saved: bool = False
    was_quantized: bool = False
    # Whether it is verified under an emulator.
    is_emulated: bool = False
    # Whether the model has weights of 16 bits, which the graph has as float32.
    was_half: bool = False
    # The branches and loops that its graphs call, which live as long as something holds them.
    control_flow: tuple[ControlFlow, ...] = ()
    # If there are any, the graph as it was captured, which shows what their bodies are given.
    captured: ExportedProgram | None = None
    # They undo the differences between two right results, before outputs are compared.
    aligners: tuple[OutputAligner, ...] = ()
    # Whether the runtime reads the caller's tensors where they lie, and does not copy them into planned memory.
    reads_inputs_in_place: bool = False
    # Whether it is such a body. Its inputs are the model's own values, and none of them is a mistake of the user's.
    is_body: bool = False
    # By a node's name, how the quantizer is to treat those that a floor was missed for: ``DYNAMIC`` or ``FLOAT``.
    precise: Mapping[str, str] = field(default_factory=dict)
    # Why layers were left in float for want of a range.
    unknown_ranges: tuple[str, ...] = ()
    # If it is to be verified: the method as the quantizer was given it. Its graphs are its ``stages``.
    unquantized: Method | None = None

    @property
    def is_quantized(self) -> bool:
        return self.simulation is not None or self.was_quantized

    @property
    def is_half(self) -> bool:
        return self.signature.is_half or self.was_half

    @property
    def first_graph(self) -> ExportedProgram:
        """The earliest that has been kept."""
        return self.stages[0].program if self.stages else self.program

    def record_stage(
        self,
        step: str,
        program: ExportedProgram,
        recorder: Recorder,
        pass_name: str | None = None,
        changed: bool = True,
    ) -> Method:
        """This method with the graph that ``step`` gave."""
        recorder.dump(f"{self.name}-{step}", step, program)
        stages = self.stages
        if changed and recorder.keeps_stages:
            with boundary(f"The graph is invalid after {step}", code="invalid-graph"):
                stages += (StageGraph(step, programs.copied(program), pass_name),)
        return replace(self, program=program, stages=stages)
