"""Run a sequence of calls in PyTorch, on methods that may share state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from etx.data.sequences import BoundCall, CallSequence, Outputs
from etx.errors import UsageError, boundary
from etx.job.group import Function, MethodGroup, set_state


class EagerMethods:
    """The methods as functions in PyTorch, from their initial state. Each has its ``module``, which holds that."""

    def __init__(self, group: MethodGroup, starts: Mapping[str, Callable[[], Function]]) -> None:
        self._group, self._starts = group, starts
        self._functions: dict[str, Any] = {}
        self._state: dict[str, torch.Tensor] = {}

    def state_for(self, method: str) -> dict[str, torch.Tensor]:
        """The shared buffers as the calls so far have left them, by this method's names."""
        names = self._group.shared.get(method, {})
        return {own: self._state[name] for own, name in names.items() if name in self._state}

    def __call__(self, call: BoundCall, inputs: list[torch.Tensor]) -> Outputs:
        if call.method not in self._functions:
            self._functions[call.method] = self._starts[call.method]()
        function = self._functions[call.method]
        set_state(function.module, self.state_for(call.method))
        outputs = function(inputs)
        for own, name in self._group.shared.get(call.method, {}).items():
            self._state[name] = function.module.get_buffer(own).clone()
        return outputs

    def checked(self, call: BoundCall, inputs: list[torch.Tensor]) -> Outputs:
        """For the float model, whose failure is the sample's."""
        remedy = "Remove or correct that sample."
        with boundary(f"The float model itself fails on {call.label}", remedy, UsageError, code="bad-samples"):
            return self(call, self._group.signatures[call.method].check(inputs))


def expected_outputs(group: MethodGroup, sequence: CallSequence) -> Iterator[Outputs]:
    """What each call should give. The float model is run only where the samples do not say."""
    needed = {call.method for call in sequence.calls if call.expected is None}
    floats = EagerMethods(group, group.references)

    def run(call: BoundCall, inputs: list[torch.Tensor]) -> Outputs:
        outputs: Outputs = ()
        if call.method in needed or (needed and group.shared):
            outputs = floats.checked(call, inputs)
        return outputs if call.expected is None else call.expected_outputs()

    return sequence.play(run)
