"""One layer's key-value cache, and attention over it, in ExecuTorch's operators for language models.

Tensors are laid out as those operators take them: batch, length, heads, width.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  It defines torch.ops.llama.


@dataclass(frozen=True)
class Scores:
    """What is done to the products of queries and keys before their softmax.

    ``mask`` is added to every head, and ``bias`` has a value for each. ``sinks`` are further scores, one a head, that
    take a share of the softmax and have no value.
    """

    scale: float | None = None
    mask: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None


class KeyValueCache(torch.nn.Module):
    """A ring keeps only the latest tokens: a position's slot is the position modulo the number of slots."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, key: torch.Tensor, value: torch.Tensor, slots: int, is_ring: bool) -> None:
        super().__init__()
        self.is_ring = is_ring
        self.register_buffer("keys", torch.zeros(1, slots, *key.shape[2:]))
        self.register_buffer("values", torch.zeros(1, slots, *value.shape[2:]))

    def write(self, key: torch.Tensor, value: torch.Tensor, start: Any, positions: torch.Tensor) -> None:
        slots = (positions % self.keys.shape[1])[None] if self.is_ring else None
        for new, stored in ((key, self.keys), (value, self.values)):
            if slots is None:
                torch.ops.llama.update_cache(new.contiguous(), stored, start)
            else:
                torch.ops.llama.update_cache_with_indices(new.contiguous(), stored, 0, slots)

    def attend(self, query: torch.Tensor, start: Any, scores: Scores) -> torch.Tensor:
        """With no mask, each query sees the tokens up to its own."""
        if _has_kernel(self.keys, self.values, scores):
            first = start if scores.mask is None else 0
            return torch.ops.llama.custom_sdpa(
                query.contiguous(), self.keys, self.values, first, scores.mask, 0.0, scores.mask is None, scores.scale
            )
        if scores.mask is not None:
            return _written_out(query, self.keys, self.values, scores, scores.mask)
        length = start + query.shape[1]
        rows = torch.arange(query.shape[1])[:, None] + start
        mask = additive(torch.arange(length) <= rows)
        return _written_out(query, self.keys.narrow(1, 0, length), self.values.narrow(1, 0, length), scores, mask)


def attend_to_all(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scores: Scores) -> torch.Tensor:
    """Cross-attention, for one query."""
    if not _has_kernel(keys, values, scores):
        return _written_out(query, keys, values, scores, scores.mask)
    # With no mask, the kernel reads the keys up to the query's position, causal or not.
    return torch.ops.llama.custom_sdpa(
        query.contiguous(), keys, values, keys.shape[1] - 1, None, 0.0, False, scores.scale
    )


def additive(allowed: torch.Tensor) -> torch.Tensor:
    return torch.where(allowed, 0.0, -math.inf)


def _has_kernel(keys: torch.Tensor, values: torch.Tensor, scores: Scores) -> bool:
    is_plain = scores.bias is None and scores.softcap is None and scores.sinks is None
    return is_plain and keys.shape[2:] == values.shape[2:]


def _written_out(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scores: Scores, mask: torch.Tensor | None
) -> torch.Tensor:
    """Heads that share a key are more rows of one product, so that no key or value is repeated."""
    (_, count, heads, width), (_, length, shared, _) = query.shape, keys.shape
    rows = query[0].transpose(0, 1).reshape(shared, -1, width) * (width**-0.5 if scores.scale is None else scores.scale)
    products = torch.bmm(rows, keys[0].permute(1, 2, 0)).reshape(heads, count, length)
    if scores.bias is not None:
        products = products + scores.bias[0].narrow(-1, 0, length)
    if scores.softcap is not None:
        products = torch.tanh(products / scores.softcap) * scores.softcap
    if mask is not None:
        products = products + mask
    if scores.sinks is None:
        weights = products.softmax(-1)
    else:
        sinks = scores.sinks.reshape(heads, 1, 1).expand(heads, count, 1)
        weights = torch.cat([products, sinks], -1).softmax(-1).narrow(-1, 0, length)
    result = torch.bmm(weights.reshape(shared, heads // shared * count, length), values[0].transpose(0, 1))
    return result.reshape(1, heads, count, values.shape[-1]).transpose(1, 2)
