"""What the methods of one program have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from etx.program.signature import Signature
from etx.spec.extensions import SampleSource
from etx.spec.records import Model

Function = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class MethodGroup:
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
    # A plugin's reader of the samples, if they belong to the whole program and not to each method.
    source: SampleSource | None = None
    # Whether the export uses the model's very parameters, because a copy could be too large for the memory.
    is_borrowed: bool = False

    @property
    def constant_methods(self) -> dict[str, Any]:
        """A program that shares state says so itself, for a caller that has no manifest."""
        return {**self.model.constant_methods, **({"shares_state": True} if self.shared else {})}

    @property
    def shared_names(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.shared.values() for name in names.values()))


def set_state(module: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    with torch.no_grad():
        for name, value in state.items():
            module.get_buffer(name).copy_(value)
