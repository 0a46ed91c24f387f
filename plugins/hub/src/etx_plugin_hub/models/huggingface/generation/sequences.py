"""Lists of calls to verify on. What each should give comes from transformers' model, on the whole text at once."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

import etx
from etx_plugin_hub.models.huggingface.generation import interface

# Single steps in one sample, and at each end of the context.
_STEPS, _EDGE_STEPS = 32, 3
_PROMPT_TOKENS = 512


def prompt_and_steps(length: int, chunk: int) -> list[int]:
    """The number of tokens in each call."""
    steps = min(_STEPS, length * 3 // 4)
    return _in_chunks(length - steps, chunk) + [1] * steps


def to_the_end(context: int, chunk: int) -> list[int]:
    """A lone first token, chunks that start at odd places, and steps up to the last position."""
    return [1, 2, *_in_chunks(context - 3 - _EDGE_STEPS, chunk), *[1] * _EDGE_STEPS]


def _in_chunks(length: int, chunk: int) -> list[int]:
    return [min(chunk, length - start) for start in range(0, length, chunk)]


def of_tokens(model: Any, tokens: torch.Tensor, counts: Sequence[int]) -> list[etx.Call]:
    ends = list(itertools.accumulate(counts))
    last = torch.tensor(ends) - 1

    def logits() -> torch.Tensor:
        if interface.takes(model, "logits_to_keep"):
            return model(input_ids=tokens, use_cache=False, logits_to_keep=last).logits[0]
        return model(input_ids=tokens, use_cache=False).logits[0, last]

    row = _rows(logits)
    return [
        etx.Call("forward", (tokens[:, start:end], torch.tensor([start])), functools.partial(row, number))
        for number, (start, end) in enumerate(itertools.pairwise([0, *ends]))
    ]


def as_a_prompt(calls: Sequence[etx.Call], chunk: int) -> list[etx.Call]:
    """The start of the same text, with no single steps. Many texts teach a pass more than one long one."""
    if not all(isinstance(call.inputs, tuple) for call in calls):
        return list(calls)
    tokens = torch.cat([call.inputs[0] for call in calls], 1)[:, :_PROMPT_TOKENS]
    starts = range(0, tokens.shape[1], chunk)
    return [etx.Call("forward", (tokens[:, start : start + chunk], torch.tensor([start]))) for start in starts]


def of_pair(model: Any, inputs: torch.Tensor, tokens: torch.Tensor) -> list[etx.Call]:
    row = _rows(lambda: model(inputs, decoder_input_ids=tokens, use_cache=False).logits[0])
    encoded = etx.Call("encoder", (inputs,))
    steps = (
        etx.Call("text_decoder", (token[None], encoded, torch.tensor([position])), functools.partial(row, position))
        for position, token in enumerate(tokens.t())
    )
    return [encoded, *steps]


def _rows(logits: Callable[[], torch.Tensor]) -> Callable[[int], torch.Tensor]:
    """They are computed when the first is asked for."""
    computed = functools.cache(torch.no_grad()(logits))
    return lambda number: computed()[number : number + 1]


def each_token(model: Any, tokens: torch.Tensor) -> etx.Labelled:
    """One step for each token but the last, since a longer call gives only its last token's logits."""
    steps = max(tokens.shape[1] - 1, 1)
    return etx.Labelled(of_tokens(model, tokens[:, :steps], [1] * steps), tokens[0, 1:].tolist() or [None])


def each_token_of_pair(model: Any, inputs: torch.Tensor, start: Sequence[int | None], text: list[int]) -> etx.Labelled:
    """The tokens of ``start`` are given, and not scored."""
    tokens = torch.tensor([_started(model, inputs, start) + text[:-1]])
    return etx.Labelled(of_pair(model, inputs, tokens), [None] * (len(start) - 1) + text)


@torch.no_grad()
def _started(model: Any, inputs: torch.Tensor, start: Sequence[int | None]) -> list[int]:
    """The model chooses the tokens that are None."""
    known: list[int] = []
    for token in start:
        chosen = None if token is not None else model(inputs, decoder_input_ids=torch.tensor([known])).logits[0, -1]
        known.append(token if chosen is None else int(chosen.argmax()))  # type: ignore[arg-type]
    return known


@torch.no_grad()
def answer(model: Any, inputs: torch.Tensor, start: Sequence[int | None], context: int) -> torch.Tensor:
    """The tokens that the decoder is given as the model generates."""
    known = _started(model, inputs, start)
    settings = {
        "do_sample": False,
        "num_beams": 1,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
        "stop_strings": None,
        "max_time": None,
        "min_length": 0,
        "max_new_tokens": min(_STEPS, context - len(known)),
    }
    return transformers.GenerationMixin.generate(model, inputs, decoder_input_ids=torch.tensor([known]), **settings)[
        :, :-1
    ]
