"""Warn of a model that was left in training mode, since its copy is exported in eval mode."""

from __future__ import annotations

import torch

from etx.spec.context import Context
from etx.steps.capture.capture import warn_of_training


def check(model: object, context: Context) -> None:
    """A graph has its mode in its operators' arguments, where capture finds it."""
    if isinstance(model, torch.nn.Module) and not isinstance(model, torch.fx.GraphModule):
        warn_of_training(context, [name for name, layer in model.named_modules() if _depends_on_mode(layer)])


def _depends_on_mode(layer: torch.nn.Module) -> bool:
    """Return whether training mode changes what the layer computes. For most layers it does not."""
    dropout = getattr(layer, "p" if "Drop" in type(layer).__name__ else "dropout", 0)
    reads_mode = "training" in getattr(getattr(getattr(layer, "forward", None), "__code__", None), "co_names", ())
    is_torch = type(layer).__module__.startswith("torch.")
    has_statistics = getattr(layer, "running_mean", None) is not None
    return getattr(layer, "training", False) and (
        has_statistics or (isinstance(dropout, float) and dropout > 0) or (reads_mode and not is_torch)
    )
