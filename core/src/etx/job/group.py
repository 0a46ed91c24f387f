"""A group holds what the methods of one program have in common."""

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
    """The data that all methods of a program share. ``model`` is the user's ``Model``, which contains all of them.

    ``references`` maps each method to a function that builds its float model. ``shared`` maps each method to the
    buffers that another method also uses, and each of those to the one name that it has in the program.
    """

    model: Model = field(default_factory=lambda: Model(None))
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    references: Mapping[str, Callable[[], Function]] = field(default_factory=dict)
    shared: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # These methods share a layer's weight with another method.
    sharing_layers: frozenset[str] = frozenset()
    # A plugin's reader of the samples, if the samples belong to the whole program and not to each method.
    source: SampleSource | None = None
    # This is true if the export uses the model's parameters without copying them, because a copy might not fit.
    is_borrowed: bool = False

    @property
    def constant_methods(self) -> dict[str, Any]:
        """The model's constant methods, plus ``shares_state`` if that holds, for a caller that has no manifest."""
        return {**self.model.constant_methods, **({"shares_state": True} if self.shared else {})}

    @property
    def shared_names(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.shared.values() for name in names.values()))


def set_state(module: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    with torch.no_grad():
        for name, value in state.items():
            module.get_buffer(name).copy_(value)
