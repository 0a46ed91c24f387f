"""The methods of one program together: the state that they share, and running a sequence of calls on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from etx.data.sequences import BoundCall, CallSequence, Outputs
from etx.errors import UsageError, boundary
from etx.program.signature import Signature
from etx.spec.records import Model

Function = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Group:
    """``model`` is the one that the user gave, around all methods.

    ``references`` build each method's float model. ``shared`` has, by method, each buffer that another method has too,
    with one name for all of them.
    """

    model: Model = field(default_factory=lambda: Model(None))
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    references: Mapping[str, Callable[[], Function]] = field(default_factory=dict)
    shared: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # The methods that have a layer's weight in common with another.
    sharing_layers: frozenset[str] = frozenset()
    # Whether the user's samples are sequences of calls.
    has_sequences: bool = False
    # A model that generates may be too large to copy. If etx has loaded it, the export uses its very parameters.
    is_borrowed: bool = False

    @property
    def generates(self) -> bool:
        return self.model.logits_method is not None

    @property
    def constant_methods(self) -> dict[str, Any]:
        """A program that shares state says so itself, for a caller that has no manifest."""
        return {**self.model.constant_methods, **({"shares_state": True} if self.shared else {})}

    @property
    def shared_names(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.shared.values() for name in names.values()))

    def expected(self, sequence: CallSequence) -> Iterator[Outputs]:
        """What each call should give. The float model is run only where the samples do not say."""
        needed = {call.method for call in sequence.calls if call.expected is None}
        floats = Ensemble(self, self.references)

        def run(call: BoundCall, inputs: list[torch.Tensor]) -> Outputs:
            outputs: Outputs = ()
            if call.method in needed or (needed and self.shared):
                outputs = floats.checked(call, inputs)
            return outputs if call.expected is None else call.expected_outputs()

        return sequence.play(run)


def set_state(module: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    with torch.no_grad():
        for name, value in state.items():
            module.get_buffer(name).copy_(value)


class Ensemble:
    """The methods as functions in PyTorch, from their initial state. Each has its ``module``, which holds that."""

    def __init__(self, group: Group, starts: Mapping[str, Callable[[], Function]]) -> None:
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
