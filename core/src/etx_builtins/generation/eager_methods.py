"""Run a sequence of calls in PyTorch, on methods that may share state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from etx.data.sequences import BoundCall, CallSequence, Outputs
from etx.errors import UsageError, boundary
from etx.job.group import Function, MethodGroup, set_state


class EagerMethods:
    """The methods of a model as PyTorch functions that start in their initial state, and pass shared state on.

    Each function has an attribute ``module``, which holds its state.
    """

    def __init__(self, group: MethodGroup, starts: Mapping[str, Callable[[], Function]]) -> None:
        self._group, self._starts = group, starts
        self._functions: dict[str, Any] = {}
        self._state: dict[str, torch.Tensor] = {}

    def state_for(self, method: str) -> dict[str, torch.Tensor]:
        """Return the current values of the shared buffers, keyed by their names in ``method``."""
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
        """Make the call on the float model, and report a failure as a fault of the sample."""
        remedy = "Remove or correct that sample."
        with boundary(f"The float model itself fails on {call.label}", remedy, UsageError, code="bad-samples"):
            return self(call, self._group.signatures[call.method].check(inputs))


def expected_outputs(group: MethodGroup, sequence: CallSequence) -> Iterator[Outputs]:
    """Yield the reference outputs of each call. The float model runs only where the sample does not supply them."""
    needed = {call.method for call in sequence.calls if call.expected is None}
    floats = EagerMethods(group, group.references)

    def run(call: BoundCall, inputs: list[torch.Tensor]) -> Outputs:
        outputs: Outputs = ()
        if call.method in needed or (needed and group.shared):
            outputs = floats.checked(call, inputs)
        return outputs if call.expected is None else call.expected_outputs()

    return sequence.play(run)
