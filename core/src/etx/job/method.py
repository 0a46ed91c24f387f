"""A ``Method`` holds one method of the program on its way through the pipeline."""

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

# A layer that a calibrated range does not suit can be quantized dynamically, or be left in float.
DYNAMIC, FLOAT = "dynamic", "float"


@dataclass(frozen=True)
class MethodSource:
    """A method before capture. The user's settings have already overridden the model's own."""

    name: str
    model: Model
    dynamic_shapes: Any = None
    input_shapes: Sequence[InputShape] = ()
    dynamic_axes: Sequence[DynamicAxis] = ()
    group: MethodGroup = field(default_factory=MethodGroup)


@dataclass(frozen=True)
class StageGraph:
    """The graph as one step left it. ``pass_name`` is set if the step is a named pass."""

    step: str
    program: ExportedProgram
    pass_name: str | None = None

    def start(self, has_state: bool) -> Function:
        """Return the graph as a PyTorch function in its initial state. A function without state is reused."""
        return programs.eager(self.program) if has_state else self._function

    @functools.cached_property
    def _function(self) -> Function:
        return programs.eager(self.program)


@dataclass(frozen=True)
class PassReport:
    """The outcome of one run of a named pass. ``status`` and ``declined`` come from its ``PassResult``."""

    name: str
    status: str
    declined: Sequence[str]


@dataclass(frozen=True)
class Calibration:
    """The data that ranges were measured on. It keeps samples for verification, since an iterator is read only once."""

    source: str
    count: int = 0
    first_samples: Sequence[Sample] = ()
    held_out: Sequence[Sample] = ()
    # These are made-up inputs of a kind that real use may bring and that the samples lack.
    probes: Sequence[Sample] = ()


@dataclass(frozen=True, kw_only=True)
class Method:
    """One captured method. ``program`` takes and returns flat tuples; ``signature`` has their names and nesting.

    A step returns a new ``Method``, and may have edited the program of the old one.
    """

    name: str
    model: Model
    signature: Signature
    program: ExportedProgram
    example: list[torch.Tensor]
    # This builds the float model that the program must match, in its initial state.
    reference: Callable[[], Function]
    # The names of the buffers that the method writes to.
    state: frozenset[str] = frozenset()
    # The buffers in ``state`` that only another method changes. This method writes them back unchanged until lowering.
    only_read: frozenset[str] = frozenset()
    group: MethodGroup = field(default_factory=MethodGroup)
    # Combinations of dynamic sizes, by axis name, that violate a shape guard which tracing recorded.
    suspect_sizes: Sequence[dict[str, int]] = ()
    # The graph after each step that changed it, so that a wrong result can be traced to the step that caused it.
    stages: tuple[StageGraph, ...] = ()
    pass_reports: tuple[PassReport, ...] = ()
    calibration: Calibration | None = None
    # The quantized graph, which PyTorch can run. It shows the quantization loss without any fault of lowering.
    simulation: ExportedProgram | None = None
    # This is true if the quantizer saw a layer that it should quantize. Layers that later passes add do not count.
    has_layers: bool = False
    # This is true when a saved program is verified again. Only the model's own graph is then available.
    is_saved: bool = False
    was_quantized: bool = False
    # This is true if the method is verified under an emulator.
    is_emulated: bool = False
    # This is true if the model has 16-bit weights, which the graph holds as float32.
    was_half: bool = False
    # The branches and loops that the method's graphs call. This reference keeps them alive.
    control_flow: tuple[ControlFlow, ...] = ()
    # If there is control flow, this is the graph as captured, which shows the inputs that the bodies receive.
    captured: ExportedProgram | None = None
    # Before outputs are compared, these remove the ways in which two correct results may differ.
    aligners: tuple[OutputAligner, ...] = ()
    # This is true if the runtime reads the caller's tensors in place, without copying them into planned memory.
    reads_inputs_in_place: bool = False
    # This is true for the body of a branch or a loop. The model computes its inputs, so none is a user's mistake.
    is_body: bool = False
    # This maps the nodes that caused a missed floor, by name, to their new precision: ``DYNAMIC`` or ``FLOAT``.
    precise: Mapping[str, str] = field(default_factory=dict)
    # The reasons why some layers have no usable range, and were therefore left in float.
    unknown_ranges: tuple[str, ...] = ()
    # The method as the quantizer received it, kept only for verification. Its graphs are in its ``stages``.
    unquantized: Method | None = None

    @property
    def is_quantized(self) -> bool:
        return self.simulation is not None or self.was_quantized

    @property
    def is_half(self) -> bool:
        """This is true if the model has 16-bit floats in its inputs, outputs or weights."""
        return self.signature.is_half or self.was_half

    @property
    def first_graph(self) -> ExportedProgram:
        """The earliest graph that has been kept."""
        return self.stages[0].program if self.stages else self.program

    def record_stage(
        self,
        step: str,
        program: ExportedProgram,
        recorder: Recorder,
        pass_name: str | None = None,
        changed: bool = True,
    ) -> Method:
        """Return this method with the graph that ``step`` produced, and record that graph."""
        recorder.dump(f"{self.name}-{step}", step, program)
        stages = self.stages
        if changed and recorder.keeps_stages:
            with boundary(f"The graph is invalid after {step}", code="invalid-graph"):
                stages += (StageGraph(step, programs.copied(program), pass_name),)
        return replace(self, program=program, stages=stages)
