"""The private names of ExecuTorch that timing relies on."""

from __future__ import annotations

import torch


def use_threads(count: int) -> None:
    """For the whole process. It must have no method loaded, because that would keep the old pool."""
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    _unsafe_reset_threadpool(count)
    torch.set_num_threads(count)
