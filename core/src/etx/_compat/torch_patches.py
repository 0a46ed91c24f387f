"""The patches of torch that tracing needs."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import Any

from etx._compat.patching import replaced, with_global


def without_printing_graphs() -> contextlib.AbstractContextManager[None]:
    """When tracing fails for want of a value, torch prints all of the graph so far."""
    return with_global(importlib.import_module("torch.export._trace"), "print", lambda *args, **kwargs: None)


def recording_innermost_lines() -> contextlib.AbstractContextManager[None]:
    """A node's stack has only the functions named ``forward``. Add the innermost line outside the libraries."""
    from torch.fx.proxy import TracerBase

    usual = TracerBase._filter_traceback_frames
    modules = filter(None, map(sys.modules.get, ("torch", "torchvision.ops", "etx", "etx_builtins")))
    skipped = ("<", *(module.__path__[0] + os.sep for module in modules))

    def frames(self: Any, stack: Any) -> Any:
        kept = usual(self, stack)
        last = next((frame for frame in reversed(stack) if not frame.filename.startswith(skipped)), None)
        return type(kept).from_list([*kept, last]) if last and last not in kept else kept

    return replaced(TracerBase, "_filter_traceback_frames", frames)
