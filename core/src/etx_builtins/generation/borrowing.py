"""Detect a pass that edits a borrowed parameter in place.

A borrowed parameter is shared with the float reference, which would then have the same fault as the program.
"""

from __future__ import annotations

import weakref

import torch

from etx.errors import ExportError
from etx.job.method import Method

# The key is the id of a method's ``Model``, which each load creates anew. A factory may return the same module again
# after its owner has changed the weights.
_at_capture: dict[int, list[torch.Tensor]] = {}


def remember(method: Method) -> None:
    """Record some values of each parameter, if the method borrows its weights and is captured for the first time."""
    if method.group.is_borrowed and (key := id(method.model)) not in _at_capture:
        _at_capture[key] = [_some_values(parameter) for parameter in method.model.module.parameters()]
        weakref.finalize(method.model, _at_capture.pop, key)


def check_unchanged(method: Method) -> None:
    """Raise an error if a parameter differs from the values that ``remember`` recorded."""
    if not method.group.is_borrowed:
        return
    module = method.model.module
    for (name, parameter), values in zip(module.named_parameters(), _at_capture[id(method.model)], strict=True):
        if not torch.equal(_some_values(parameter), values):
            raise ExportError(
                f"A pass edited {name} in place, and a model that generates shares it with its float reference.",
                "Have the pass add a new constant, or give etx.export the module itself, which it then copies.",
                code="pass-failed",
            )


def _some_values(parameter: torch.Tensor) -> torch.Tensor:
    """Return a copy of some of the values.

    Values are compared because a write through ``data`` leaves no other trace.
    """
    return parameter.detach().flatten()[:: 101 if parameter.numel() > 100_000 else 1].nan_to_num()
