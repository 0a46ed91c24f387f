"""This module holds the patches of torch that tracing needs."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch

from etx._compat.patching import Function, patch


def without_printing_graphs() -> AbstractContextManager[None]:
    """Keep torch from printing the whole graph when tracing fails because it needs a tensor's value."""
    return patch(importlib.import_module("torch.export._trace"), "print", lambda *args, **kwargs: None, default=print)


def without_fast_paths() -> AbstractContextManager[None]:
    """Turn off the fast path of ``nn.TransformerEncoder``, which cannot be traced and gives zeros for padding."""
    return patch(torch.backends.mha, "get_fastpath_enabled", lambda _: False)


def recording_innermost_lines() -> AbstractContextManager[None]:
    """Add the innermost line outside the libraries to each node's stack, where torch keeps only ``forward`` methods."""
    from torch.fx.proxy import TracerBase

    modules = filter(None, map(sys.modules.get, ("torch", "torchvision.ops", "etx", "etx_builtins")))
    skipped = ("<", *(module.__path__[0] + os.sep for module in modules))

    def frames(original: Function, tracer: Any, stack: Any) -> Any:
        kept = original(tracer, stack)
        last = next((frame for frame in reversed(stack) if not frame.filename.startswith(skipped)), None)
        return type(kept).from_list([*kept, last]) if last and last not in kept else kept

    return patch(TracerBase, "_filter_traceback_frames", frames)
