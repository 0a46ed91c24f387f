"""Read the updates of a key-value cache, and compute them so that they have a gradient."""

from __future__ import annotations

from typing import Any

import torch

from etx.graph import op_name

_UPDATES = ("llama::update_cache", "llama::update_cache_with_indices")


def is_update(node: Any) -> bool:
    """Tell whether the node writes to a cache. Its keyword arguments are those of ``updated``."""
    return op_name(node) == "auto_functionalized" and node.args[0].name() in _UPDATES


def updated(
    value: torch.Tensor, cache: torch.Tensor, start_pos: int, indices: torch.Tensor | None = None
) -> tuple[None, torch.Tensor]:
    """Return what such a node returns, which is nothing and the new cache."""
    if indices is None:
        return None, cache.slice_scatter(value, 1, start_pos, start_pos + value.shape[1])
    return None, cache.scatter(1, indices[..., None, None].expand_as(value), value)
