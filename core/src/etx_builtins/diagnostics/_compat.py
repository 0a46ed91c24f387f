"""This module holds the messages of torch by which a failure is recognized."""

from __future__ import annotations

import re


def needed_value(error: BaseException) -> str | None:
    """Return what tracing needed from a tensor's values: a ``count``, a ``condition``, a ``number``, or None."""
    from torch._subclasses.fake_tensor import DataDependentOutputException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    text = str(error)
    if isinstance(error, DataDependentOutputException):
        return "condition"
    if not isinstance(error, GuardOnDataDependentSymNode) and "data-dependent" not in text.lower():
        return None
    if re.search(r"Size-like symbols: u[0-9]", text):
        return "count"
    return "number" if "Could not extract specialized integer" in text or "zuf" in text else "condition"


def is_of_numpy(error: BaseException) -> bool:
    return ".numpy() is not supported" in str(error) or "Can't call numpy()" in str(error)
