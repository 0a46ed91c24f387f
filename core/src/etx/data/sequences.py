"""A ``CallSequence`` is a list of calls to a program's methods, which a runner makes in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from etx.errors import UsageError, boundary
from etx.program import structure

Outputs = Sequence[torch.Tensor]


@dataclass(frozen=True)
class BoundCall:
    """One call in a sequence. Each of its flat ``inputs`` is a tensor, or the index of the call that produces it."""

    label: str
    method: str
    inputs: Sequence[torch.Tensor | int]
    expected: Any = None

    def expected_outputs(self) -> Outputs:
        found: dict[str, torch.Tensor] = {}
        with boundary(f"The expected result of {self.label} failed", "Correct it.", UsageError, code="bad-samples"):
            structure.flatten(self.expected() if callable(self.expected) else self.expected, "", found)
        return list(found.values())


@dataclass(frozen=True)
class CallSequence:
    label: str
    calls: Sequence[BoundCall]

    def head(self, count: int) -> CallSequence:
        return CallSequence(self.label, self.calls[:count])

    def without_expected(self) -> CallSequence:
        return CallSequence(self.label, [replace(call, expected=None) for call in self.calls])

    def play(self, run: Callable[[BoundCall, list[torch.Tensor]], Outputs]) -> Iterator[Outputs]:
        """Make the calls in order, and yield the outputs of each. Only outputs that a later call takes are kept."""
        needed = {item for call in self.calls for item in call.inputs if isinstance(item, int)}
        kept: dict[int, torch.Tensor] = {}
        for number, call in enumerate(self.calls):
            outputs = run(call, [kept[item] if isinstance(item, int) else item for item in call.inputs])
            if number in needed:
                kept[number] = outputs[0]
            yield outputs
