"""What is put in the place of the libraries' own code while a model is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from etx import _compat
from etx.steps.capture.rewrites import detectors, recurrent, signals


@contextlib.contextmanager
def for_tracing(will_train: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_compat.with_shapes_from(recurrent.SHAPES))
        stack.enter_context(torch.set_grad_enabled(will_train))
        stack.enter_context(_compat.recording_innermost_lines())
        stack.enter_context(_compat.without_printing_graphs())
        stack.enter_context(without_fast_paths())
        stack.enter_context(_compat.replaced(torch, "istft", signals.istft))
        stack.enter_context(detectors.for_any_count())
        yield


@contextlib.contextmanager
def without_fast_paths() -> Iterator[None]:
    """Those of ``nn.TransformerEncoder`` cannot be traced, and give zeros at padded places."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
