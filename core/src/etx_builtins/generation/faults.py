"""Tell a fault from the loss that quantization always brings, and find the step that caused the fault."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from etx.data.sequences import CallSequence, Outputs
from etx.errors import EtxError, VerificationError, boundary
from etx.graph import programs
from etx.job.method import Method, StageGraph
from etx.steps.quantize import weights
from etx.verification import blame
from etx_builtins.generation.divergence import Differences
from etx_builtins.generation.eager_methods import EagerMethods

# Two graphs with the same integer weights still round their activations differently. One may have this many times the
# other's noise, plus this fraction of the signal.
_NOISE_FACTOR, _SPARE_NOISE = 2.0, 0.003


def is_within(found: Differences, baseline: Differences) -> bool:
    """Tell whether ``found`` is about as accurate as ``baseline``, or more so."""
    return found.noise <= _NOISE_FACTOR * baseline.noise + _SPARE_NOISE


@dataclass(frozen=True)
class Trial:
    """One sequence and its reference outputs, on which the graphs of the export's stages are run in PyTorch."""

    methods: Sequence[Method]
    sequence: CallSequence
    expected: Sequence[Outputs]
    # The SQNR floor of a graph in which nothing is quantized.
    float_floor: float

    def differences(self, actual: Sequence[Outputs]) -> Differences:
        return Differences.between(self.methods, self.sequence.calls, self.expected, actual)

    def simulate(self, stages: Mapping[str, StageGraph]) -> Differences | None:
        """Run the graphs of ``stages``, and return their errors.

        The result is None if a graph cannot run, as may happen with a backend's own operators.
        """
        starts = {m.name: functools.partial(programs.eager, stages[m.name].program, m.state) for m in self.methods}
        try:
            with boundary("The graph fails in PyTorch"):
                return self.differences(list(self.sequence.play(EagerMethods(self.methods[0].group, starts))))
        except EtxError:
            return None

    def looks_right(self, program: Differences) -> bool:
        """Tell whether a quantized program is about as accurate as the first quantized graph."""
        first = {m.name: next((s for s in m.stages if _quantization_level(s)[0]), m.stages[-1]) for m in self.methods}
        return (baseline := self.simulate(first)) is not None and is_within(program, baseline)

    def find_fault(self, program: Differences) -> VerificationError | None:
        """Return an error that blames the first step which lost accuracy without quantizing anything, or None."""
        current = {method.name: method.stages[0] for method in self.methods}
        steps = [(method.name, stage) for method in self.methods for stage in method.stages[1:]]
        baseline: Differences | None = None
        for name, stage in [(self.methods[0].name, self.methods[0].stages[0]), *sorted(steps, key=_is_quantized)]:
            is_first = stage is current[name]
            quantizes = (
                any(_quantization_level(s)[0] for s in current.values())
                if is_first
                else _quantization_level(stage) > _quantization_level(current[name])
            )
            if (found := self.simulate(current | {name: stage})) is None:
                continue
            current[name] = stage
            if quantizes:
                baseline = found
            elif not self._is_right(found, baseline):
                return blame.stage_error(stage)
        return None if self._is_right(program, baseline) else blame.lowering_error()

    def _is_right(self, found: Differences, baseline: Differences | None) -> bool:
        return is_within(found, baseline) if baseline else found.worst[0] >= self.float_floor


def _is_quantized(step: tuple[str, StageGraph]) -> bool:
    return _quantization_level(step[1])[0]


def _quantization_level(stage: StageGraph) -> tuple[bool, float]:
    """Return whether the graph is quantized, and a number that grows as fewer of its weights remain in float."""
    count = weights.count(stage.program)
    is_quantized = weights.is_quantized(stage.program) or count.quantized > 0
    return is_quantized, -(count.total - count.quantized) if is_quantized else -float("inf")
