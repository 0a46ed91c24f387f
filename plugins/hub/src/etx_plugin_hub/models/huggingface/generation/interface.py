"""Take over a model's attention through transformers' three public interfaces: attention, masks and the cache.

Nothing here knows an architecture. Inside ``handled_by``, a ``Handler`` gets those calls in the order in which the
model makes them. Outside it, as in an encoder, attention is transformers' own.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import torch
import transformers
from transformers.cache_utils import Cache, EncoderDecoderCache

from etx_plugin_hub.models.huggingface.generation.key_value_cache import Scores

_NAME = "etx_cached"
# Whether the queries at the first positions may see the keys at the second.
Rule = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Pair = tuple[torch.Tensor, torch.Tensor]


class Handler(Protocol):
    """``start`` is the position of the call's first token."""

    start: Any

    def mask(self, rule: Rule) -> torch.Tensor | None: ...

    def store(self, key: torch.Tensor, value: torch.Tensor, is_cross: bool) -> Pair: ...

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scores: Scores) -> torch.Tensor: ...


_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


@contextlib.contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def taken_over(model: Any) -> Any:
    """A copy that shares the parameters. The model itself stays as the reference."""
    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    result = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    for part in result.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation(_NAME)
    if hasattr(result, "set_experts_implementation"):  # ExecuTorch has no kernel for the usual, grouped product.
        result.set_experts_implementation("batched_mm")
    return result


def cache_arguments(model: Any, handler: Handler, stores: bool = True) -> dict[str, Any]:
    """For a model that takes its positions from its cache. Unless the cache ``stores``, it only tells the position."""
    cache: Any = _Cache(handler, is_cross=False, stores=stores)
    if model.config.is_encoder_decoder:
        cache = EncoderDecoderCache(cache, _Cache(handler, is_cross=True))
    return {"cache" if takes(model, "cache") else "past_key_values": cache, "use_cache": True}


def takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


class _Cache(Cache):
    def __init__(self, handler: Handler, is_cross: bool, stores: bool = True) -> None:
        super().__init__(layers=[])
        self._handler, self._is_cross, self._stores = handler, is_cross, stores

    def update(self, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> Pair:
        return self._handler.store(key, value, self._is_cross) if self._stores else (key, value)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return 0 if self._is_cross else self._handler.start


def _mask(**given: Any) -> torch.Tensor | None:
    if (handler := _handler.get()) is None:
        return transformers.AttentionMaskInterface()["sdpa"](**given)
    first = torch.zeros((), dtype=torch.long)
    return handler.mask(lambda queries, keys: given["mask_function"](first, first, queries, keys))


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any = None, **given: Any
) -> tuple[torch.Tensor, None]:
    if (handler := _handler.get()) is None:
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **given)
    scores = Scores(
        given.get("scaling"), attention_mask, given.get("position_bias"), given.get("softcap"), given.get("s_aux")
    )
    return handler.attend(query, key, value, scores), None
