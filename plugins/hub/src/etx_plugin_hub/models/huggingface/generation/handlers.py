"""What answers a model's attention: a ``Survey`` finds the caches that it needs, and a ``Step`` uses them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from etx_plugin_hub.models.huggingface.generation.interface import Pair, Rule
from etx_plugin_hub.models.huggingface.generation.key_value_cache import (
    KeyValueCache,
    Scores,
    additive,
    as_given,
    attend_to_all,
)

_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Layout:
    """For each mask that a call makes, the slots of its caches, or None where no mask is needed."""

    context: int
    masks: tuple[int | None, ...]
    # T5 gives its cross-attention a bias of zeros.
    has_cross_bias: bool


class CrossRecorder:
    """Gathers the cross-attention's keys and values. All else that the call computes is left unread."""

    start = 0

    def __init__(self) -> None:
        self.cross: list[torch.Tensor] = []

    def mask(self, rule: Rule) -> torch.Tensor | None:
        return None

    def store(self, key: torch.Tensor, value: torch.Tensor, is_cross: bool) -> Pair:
        self.cross += [key[0], value[0]] if is_cross else []
        return key, value

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scores: Scores) -> torch.Tensor:
        return query.new_zeros((1, query.shape[2], query.shape[1], value.shape[3]))


class Survey(CrossRecorder):
    """For one call in eager mode. Later calls have up to ``chunk`` tokens, at positions under ``context``."""

    def __init__(self, context: int, chunk: int) -> None:
        super().__init__()
        self.caches: list[KeyValueCache] = []
        self._context, self._chunk = context, chunk
        self._masks: list[int | None] = []
        self._is_cross = self._has_cross_bias = False

    @property
    def layout(self) -> Layout:
        return Layout(self._context, tuple(self._masks), self._has_cross_bias)

    def mask(self, rule: Rule) -> torch.Tensor | None:
        keys = torch.arange(self._context)
        # The last query that sees the first key has the longest reach, in a sliding window and in fixed blocks.
        farthest = keys[rule(keys, keys[:1]).expand(self._context)][-1:]
        queries = torch.cat([keys[:: -(-self._context // _SAMPLED_ROWS)], keys[-1:], farthest])[:, None]
        allowed = rule(queries, keys).expand(len(queries), self._context)
        reach = int((queries - keys)[allowed].max()) + 1
        is_needed = not allowed.all() and not torch.equal(allowed, keys <= queries)
        self._masks.append(slots := min(self._context, reach + self._chunk - 1) if is_needed else None)
        return None if slots is None else torch.zeros(1, slots)

    def store(self, key: torch.Tensor, value: torch.Tensor, is_cross: bool) -> Pair:
        self._is_cross = is_cross
        return super().store(key, value, is_cross)

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scores: Scores) -> torch.Tensor:
        if self._is_cross:
            self._has_cross_bias |= scores.bias is not None and bool(scores.bias.any())
        else:
            slots = self._context if scores.mask is None else scores.mask.shape[-1]
            self.caches.append(KeyValueCache(key, value, slots, is_ring=slots < self._context))
        return super().attend(query, key, value, scores)


class Step:
    """One call, of ``count`` tokens from ``position`` on. ``cross`` is what a ``CrossRecorder`` gathered, joined."""

    def __init__(
        self,
        layout: Layout,
        caches: Sequence[Any],
        position: torch.Tensor,
        count: int,
        cross: torch.Tensor | None = None,
    ) -> None:
        self.start: Any = position.item()
        torch._check(self.start >= 0)
        torch._check(self.start + count <= layout.context)
        self.positions = torch.arange(count) + position
        self._layout, self._masks, self._caches = layout, iter(layout.masks), iter(caches)
        self._end = position + (count - 1)
        self._cross: Any = cross
        self._taken = 0
        self._stored: KeyValueCache | Pair | None = None

    def mask(self, rule: Rule) -> torch.Tensor | None:
        if (slots := next(self._masks)) is None:
            return None
        # The position that each slot holds after this call's writes. It is negative if the slot is yet unused.
        keys = self._end - (self._end + (slots - torch.arange(slots))) % slots
        return additive(rule(self.positions[:, None], keys) & (keys >= 0))

    def store(self, key: torch.Tensor, value: torch.Tensor, is_cross: bool) -> Pair:
        if is_cross:
            self._stored = self._next_cross(key.shape[1]), self._next_cross(value.shape[1])
            return as_given(self._stored[0]), as_given(self._stored[1])
        self._stored = cache = next(self._caches)
        cache.write(key, value, self.start, self.positions)
        return as_given(cache.keys), as_given(cache.values)

    def _next_cross(self, heads: int) -> torch.Tensor:
        self._taken += heads
        return self._cross[self._taken - heads : self._taken].unsqueeze(2)

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scores: Scores) -> torch.Tensor:
        if self._stored is None:
            self.store(key, value, is_cross=False)
        stored, self._stored = self._stored, None
        if isinstance(stored, KeyValueCache):
            return stored.attend(query, self.start, scores)
        assert stored is not None
        return attend_to_all(
            query, *stored, scores if self._layout.has_cross_bias else dataclasses.replace(scores, bias=None)
        )
