"""Call a generating program's methods, and choose each token."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tokenizers import Tokenizer

import etx
from etx_plugin_hub.generating import settings
from etx_plugin_hub.generating.guessing import Guesser

Chooser = Callable[[list[int], torch.Tensor], int]


class Decoder:
    """Keeps track of the tokens that the program's cache holds, so that they are not computed again.

    With ``guesses``, a step also feeds the tokens that may come next, and keeps their logits in case they do.
    """

    def __init__(self, program: etx.Program, method: str, chunk: int, max_rewind: int, guesses: bool) -> None:
        self._method, self._chunk, self._max_rewind = program.method(method), chunk, max_rewind
        self._most_guesses = min(chunk - 1, max_rewind) if guesses else 0
        self._guesser, self._ahead = Guesser(), list[torch.Tensor]()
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
        self._guesser, self._ahead = Guesser(), []
        for start in range(kept, len(tokens), self._chunk):
            logits = self._feed(tokens[start : start + self._chunk])
        return logits[-1:], len(tokens) - kept

    def step(self, tokens: Sequence[int], room: int) -> torch.Tensor:
        """The logits after ``tokens``, which are one more than before. At most ``room`` later steps will follow."""
        if not self._ahead or self._held[len(tokens) - 1] != tokens[-1]:
            del self._held[len(tokens) - 1 :]
            guessed = self._guesser.guess(tokens, min(self._most_guesses, room)) if self._most_guesses else []
            self._ahead = list(self._feed([tokens[-1], *guessed], bool(guessed))[-1 - len(guessed) :].split(1))
        return self._ahead.pop(0)

    def _feed(self, tokens: Sequence[int], wants_each: bool = False) -> torch.Tensor:
        """A negative position asks for the logits of each token."""
        position = -1 - len(self._held) if wants_each else len(self._held)
        self._farthest = max(self._farthest, len(self._held) + len(tokens))
        self.last_inputs = [torch.tensor([tokens]), *self._encoded, torch.tensor([position])]
        result = self._method(*self.last_inputs)
        self._held += tokens
        while not isinstance(result, torch.Tensor):
            result = next(iter(result.values() if isinstance(result, Mapping) else result))
        return result.reshape(-1, result.shape[-1])


def chooser(saved: Mapping[str, Any], text: settings.Text, temperature: float) -> Chooser:
    """The model's ``saved`` settings apply as in transformers."""
    steps = settings.processors(settings.PROCESSORS, saved, text)
    samplers = settings.processors(settings.SAMPLERS, saved, text) if temperature else []

    def choose(tokens: list[int], logits: torch.Tensor) -> int:
        given, so_far = logits, torch.tensor([tokens]) if steps or samplers else None
        for step in steps:
            logits = step(so_far, logits)
        best = int(logits.numpy().argmax())
        if not logits[0, best].isfinite():
            if logits[0, best] > 0 and given[0, best].isfinite():  # A setting has made it certain.
                return best
            raise etx.RunError("The program's logits are not finite.", "Export again, with a more precise recipe.")
        if not temperature:
            return best
        logits = (logits.double() - logits[0, best]) / temperature
        for step in samplers:
            logits = step(so_far, logits)
        return int(torch.multinomial(logits.softmax(-1), 1))

    return choose


def stopper(saved: Mapping[str, Any], tokenizer: Tokenizer) -> Callable[[list[int]], bool]:
    """Whether the last of the tokens completes one of the model's ``stop_strings``."""
    if not saved.get("stop_strings"):
        return lambda tokens: False
    from transformers import PreTrainedTokenizerFast, StopStringCriteria

    criteria = StopStringCriteria(PreTrainedTokenizerFast(tokenizer_object=tokenizer), saved["stop_strings"])
    return lambda tokens: bool(criteria(torch.tensor([tokens]), None))
