"""One layer's key-value cache, and attention over it, in ExecuTorch's operators for language models.

Tensors come as transformers has them: 1, heads, length, width. The operators take batch, length, heads, width. They get
each head of the keys as an item of the batch, so that its keys lie together in memory.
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
        self.register_buffer("keys", torch.zeros(key.shape[1], slots, 1, key.shape[3]))
        self.register_buffer("values", torch.zeros(value.shape[1], slots, 1, value.shape[3]))

    def write(self, key: torch.Tensor, value: torch.Tensor, start: Any, positions: torch.Tensor) -> None:
        for new, stored in ((as_stored(key), self.keys), (as_stored(value), self.values)):
            if self.is_ring:
                slots = (positions % stored.shape[1]).repeat(len(stored), 1)
                torch.ops.llama.update_cache_with_indices(new, stored, 0, slots)
            else:
                torch.ops.llama.update_cache(new, stored, start)

    def attend(self, query: torch.Tensor, start: Any, scores: Scores) -> torch.Tensor:
        """With no mask, each query sees the tokens up to its own."""
        if _has_kernel(self.keys, self.values, scores):
            is_causal = scores.mask is None
            return _in_the_kernel(query, self.keys, self.values, start if is_causal else 0, is_causal, scores)
        if scores.mask is not None:
            return _written_out(query, self.keys, self.values, scores, scores.mask)
        count, length = query.shape[2], start + query.shape[2]
        is_one = isinstance(count, int) and count == 1
        mask = None if is_one else additive(torch.arange(length) <= torch.arange(count)[:, None] + start)
        return _written_out(query, self.keys.narrow(1, 0, length), self.values.narrow(1, 0, length), scores, mask)


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(tensor.shape[1], -1, 1, tensor.shape[3]).contiguous()


def as_given(stored: torch.Tensor) -> torch.Tensor:
    return stored.permute(2, 0, 1, 3)


def attend_to_all(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scores: Scores) -> torch.Tensor:
    """Cross-attention, for one query. With no mask, the kernel reads the keys up to the query's position."""
    if _has_kernel(keys, values, scores):
        return _in_the_kernel(query, keys, values, keys.shape[1] - 1, False, scores)
    return _written_out(query, keys, values, scores, scores.mask)


def additive(allowed: torch.Tensor) -> torch.Tensor:
    return torch.where(allowed, 0.0, -math.inf)


def _has_kernel(keys: torch.Tensor, values: torch.Tensor, scores: Scores) -> bool:
    is_plain = scores.bias is None and scores.softcap is None and scores.sinks is None
    return is_plain and keys.shape[3] == values.shape[3]


def _in_the_kernel(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, start: Any, is_causal: bool, scores: Scores
) -> torch.Tensor:
    """Like the next, it gives 1, length, heads, width."""
    _, heads, _, width = query.shape
    grouped = query.reshape(len(keys), heads // len(keys), -1, width).transpose(1, 2).contiguous()
    result = torch.ops.llama.custom_sdpa(grouped, keys, values, start, scores.mask, 0.0, is_causal, scores.scale)
    return result.transpose(0, 1).reshape(1, -1, heads, width)


def _written_out(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scores: Scores, mask: torch.Tensor | None
) -> torch.Tensor:
    """Heads that share a key are more rows of one product, so that no key or value is repeated."""
    (_, heads, count, width), (shared, length, _, _) = query.shape, keys.shape
    rows = query.reshape(shared, -1, width) * (width**-0.5 if scores.scale is None else scores.scale)
    products = torch.bmm(rows, keys.squeeze(2).transpose(1, 2)).reshape(heads, count, length)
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
    result = torch.bmm(weights.reshape(shared, heads // shared * count, length), values.squeeze(2))
    return result.reshape(1, heads, count, values.shape[-1]).transpose(1, 2)
