"""Take a TorchScript module as a model. Tracing sees the operators that its interpreter calls."""

from __future__ import annotations

import zipfile
from typing import Any

import torch


def is_saved_at(path: str) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


class Wrapper(torch.nn.Module):
    """An eager module around a scripted one, which ``torch.export`` refuses and which takes no hooks."""

    def __init__(self, script: torch.jit.ScriptModule) -> None:
        super().__init__()
        self.script = script

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.jit.optimized_execution(False):  # Its optimizer would fuse operators into ones that no graph has.
            return self.script(*args, **kwargs)
