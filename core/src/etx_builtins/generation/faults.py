"""Tell a fault from the loss that quantization is bound to bring, and find the step that has it."""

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

# Two graphs with the same integers round their activations differently. One may have this many times the other's noise,
# and this share of the signal besides.
_NOISE_FACTOR, _SPARE_NOISE = 2.0, 0.003


def is_within(found: Differences, baseline: Differences) -> bool:
    return found.noise <= _NOISE_FACTOR * baseline.noise + _SPARE_NOISE


@dataclass(frozen=True)
class Trial:
    """One sequence, with what its calls should give, on which to run the graphs in PyTorch."""

    methods: Sequence[Method]
    sequence: CallSequence
    expected: Sequence[Outputs]
    # For a graph in which nothing is quantized.
    float_floor: float

    def differences(self, actual: Sequence[Outputs]) -> Differences:
        return Differences.between(self.methods, self.sequence.calls, self.expected, actual)

    def simulated(self, stages: Mapping[str, StageGraph]) -> Differences | None:
        """None if a graph cannot be run: a backend's own operators may not run in PyTorch."""
        starts = {m.name: functools.partial(programs.eager, stages[m.name].program, m.state) for m in self.methods}
        try:
            with boundary("The graph fails in PyTorch"):
                return self.differences(list(self.sequence.play(EagerMethods(self.methods[0].group, starts))))
        except EtxError:
            return None

    def looks_right(self, program: Differences) -> bool:
        """For a quantized program, from the first graph that is quantized."""
        first = {m.name: next((s for s in m.stages if _amount(s)[0]), m.stages[-1]) for m in self.methods}
        return (baseline := self.simulated(first)) is not None and is_within(program, baseline)

    def fault(self, program: Differences) -> VerificationError | None:
        """Each step in turn must keep the accuracy of the one before, unless it quantizes something."""
        current = {method.name: method.stages[0] for method in self.methods}
        steps = [(method.name, stage) for method in self.methods for stage in method.stages[1:]]
        baseline: Differences | None = None
        for name, stage in [(self.methods[0].name, self.methods[0].stages[0]), *sorted(steps, key=_is_quantized)]:
            is_first = stage is current[name]
            quantizes = (
                any(_amount(s)[0] for s in current.values()) if is_first else _amount(stage) > _amount(current[name])
            )
            if (found := self.simulated(current | {name: stage})) is None:
                continue
            current[name] = stage
            if quantizes:
                baseline = found
            elif not self._is_right(found, baseline):
                return blame.of_stage(stage)
        return None if self._is_right(program, baseline) else blame.of_lowering()

    def _is_right(self, found: Differences, baseline: Differences | None) -> bool:
        return is_within(found, baseline) if baseline else found.worst[0] >= self.float_floor


def _is_quantized(step: tuple[str, StageGraph]) -> bool:
    return _amount(step[1])[0]


def _amount(stage: StageGraph) -> tuple[bool, float]:
    count = weights.count(stage.program)
    is_quantized = weights.is_quantized(stage.program) or count.quantized > 0
    return is_quantized, -(count.total - count.quantized) if is_quantized else -float("inf")
