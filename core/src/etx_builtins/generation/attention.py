"""Implement ExecuTorch's attention operator for language models in PyTorch, for the graphs that an export runs.

The operator's own eager implementation is the very kernel that verification must check, and it prints a line on each
call.
"""

from __future__ import annotations

from typing import Any

import torch


def custom_sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    start_pos: int,
    attn_mask: torch.Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    """Compute attention. Without a mask, it reads the keys up to the last query's position, whether causal or not."""
    mask: Any = attn_mask
    if mask is None:
        end = start_pos + query.shape[1]
        key, value = key.narrow(1, 0, end), value.narrow(1, 0, end)
        mask = torch.arange(end) <= torch.arange(start_pos, end)[:, None] if is_causal else None
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    result = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return result.transpose(1, 2).contiguous()
