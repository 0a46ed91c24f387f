"""This module holds the private names of ExecuTorch that timing relies on."""

from __future__ import annotations

import torch


def use_threads(count: int) -> None:
    """Set the thread count of the whole process. No method may be loaded, because it would keep the old pool."""
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    _unsafe_reset_threadpool(count)
    torch.set_num_threads(count)
