"""Call a generating program's methods, and choose each token."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import etx

Chooser = Callable[[list[int], torch.Tensor], int]


class Decoder:
    """Keeps track of the tokens that the program's cache holds, so that they are not computed again."""

    def __init__(self, program: etx.Program, method: str, chunk: int, max_rewind: int) -> None:
        self._method, self._chunk, self._max_rewind = program.method(method), chunk, max_rewind
        self._held: list[int] = []
        self._farthest = 0
        self._encoded: list[torch.Tensor] = []
        self.last_inputs: list[torch.Tensor] = []

    def start(self, *encoded: torch.Tensor) -> None:
        """Forget the cache. ``encoded`` is an encoder's output, for each later call."""
        self._held, self._farthest, self._encoded = [], 0, list(encoded)

    def prefill(self, tokens: Sequence[int]) -> tuple[torch.Tensor, int]:
        """The logits after ``tokens``, and how many of those had to be computed."""
        pairs = zip(self._held, tokens[:-1], strict=False)
        kept = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if self._farthest - kept > self._max_rewind:  # A sliding window's cache has dropped what is needed.
            kept = self._farthest = 0
        del self._held[kept:]
        for start in range(kept, len(tokens), self._chunk):
            logits = self.feed(tokens[start : start + self._chunk])
        return logits, len(tokens) - kept

    def feed(self, tokens: Sequence[int]) -> torch.Tensor:
        self._farthest = max(self._farthest, len(self._held) + len(tokens))
        self.last_inputs = [torch.tensor([tokens]), *self._encoded, torch.tensor([len(self._held)])]
        result = self._method(*self.last_inputs)
        self._held += tokens
        while not isinstance(result, torch.Tensor):
            result = next(iter(result.values() if isinstance(result, Mapping) else result))
        return result.reshape(-1, result.shape[-1])[-1:]


def chooser(settings: Mapping[str, Any], ends: Sequence[int], first: int, last: int, temperature: float) -> Chooser:
    """For a text that has ``first`` tokens now, and at most ``last``. The model's settings apply as in transformers."""
    steps = _processors(settings, list(ends), first, last)

    def choose(tokens: list[int], logits: torch.Tensor) -> int:
        so_far = torch.tensor([tokens]) if steps else None
        for step in steps:
            logits = step(so_far, logits)
        best = int(logits.numpy().argmax())
        if not logits[0, best].isfinite():
            raise etx.RunError("The program's logits are not finite.", "Export again, with a more precise recipe.")
        if not temperature:
            return best
        return int(torch.multinomial(((logits.double() - logits[0, best]) / temperature).softmax(-1), 1))

    return choose


def _processors(settings: Mapping[str, Any], ends: list[int], first: int, last: int) -> list[Any]:
    # Each setting's value that changes nothing, the class of transformers that applies it, and its further arguments.
    known: dict[str, tuple[Any, str, Callable[[Any], tuple[Any, ...]]]] = {
        "repetition_penalty": (1, "RepetitionPenaltyLogitsProcessor", lambda value: (float(value),)),
        "no_repeat_ngram_size": (0, "NoRepeatNGramLogitsProcessor", lambda value: (value,)),
        "bad_words_ids": ([], "NoBadWordsLogitsProcessor", lambda value: (value, ends)),
        "min_length": (0, "MinLengthLogitsProcessor", lambda value: (value, ends)),
        "min_new_tokens": (0, "MinNewTokensLengthLogitsProcessor", lambda value: (first, value, ends)),
        "forced_bos_token_id": (None, "ForcedBOSTokenLogitsProcessor", lambda value: (value,)),
        "forced_eos_token_id": (None, "ForcedEOSTokenLogitsProcessor", lambda value: (last, value)),
        "suppress_tokens": ([], "SuppressTokensLogitsProcessor", lambda value: (value,)),
        "begin_suppress_tokens": ([], "SuppressTokensAtBeginLogitsProcessor", lambda value: (value, first)),
    }
    used = {name: entry for name, entry in known.items() if settings.get(name, entry[0]) != entry[0]}
    if not used:
        return []
    from transformers.generation import logits_process

    return [getattr(logits_process, kind)(*arguments(settings[name])) for name, (_, kind, arguments) in used.items()]
