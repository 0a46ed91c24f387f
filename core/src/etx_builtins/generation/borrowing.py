"""Notice a pass that edits a borrowed parameter in place. The float reference would then share the program's fault."""

from __future__ import annotations

import weakref

import torch

from etx.errors import ExportError
from etx.job.method import Method

_at_capture: weakref.WeakKeyDictionary[torch.nn.Module, list[torch.Tensor]] = weakref.WeakKeyDictionary()


def remember(method: Method) -> None:
    if method.group.is_borrowed:
        module = method.model.module
        _at_capture.setdefault(module, [_some_values(parameter) for parameter in module.parameters()])


def check_unchanged(method: Method) -> None:
    if not method.group.is_borrowed:
        return
    module = method.model.module
    for (name, parameter), values in zip(module.named_parameters(), _at_capture[module], strict=True):
        if not torch.equal(_some_values(parameter), values):
            raise ExportError(
                f"A pass edited {name} in place, and a model that generates shares it with its float reference.",
                "Have the pass add a new constant, or give etx.export the module itself, which it then copies.",
                code="pass-failed",
            )


def _some_values(parameter: torch.Tensor) -> torch.Tensor:
    """A write through ``data`` leaves no other trace."""
    return parameter.detach().flatten()[:: 101 if parameter.numel() > 100_000 else 1].nan_to_num()
