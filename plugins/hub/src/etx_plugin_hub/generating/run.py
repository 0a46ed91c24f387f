"""One generation as it grows: its tokens, its text, which is streamed, and its timings."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import etx

Listener = Callable[[str], object]


@dataclass
class Generation:
    """``tokens`` are the new ids, with the end token.

    ``stop_reason`` is ``end-token``, ``stop-string``, ``max-tokens`` or ``context``.
    ``prompt_tokens`` are those that were computed before the first new one: in a chat, not those that the cache held.
    """

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    stop_reason: str = "end-token"
    prompt_tokens: int = 0
    time_to_first_token_ms: float = 0.0
    prefill_tokens_per_second: float = 0.0
    decode_tokens_per_second: float = 0.0


class Run:
    def __init__(
        self, tokenizer: Tokenizer, max_tokens: int | None, temperature: float, on_text: Listener | None
    ) -> None:
        if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
            raise etx.UsageError(f"The most tokens to generate is {max_tokens}.", "Give a whole number from 1.")
        if not 0 <= temperature < math.inf:
            raise etx.UsageError(f"The temperature is {temperature}.", "Give 0 for the likeliest token, or more.")
        self.result, self.max_tokens, self.temperature = Generation(), max_tokens or math.inf, temperature
        self._tokenizer, self._on_text = tokenizer, on_text or (lambda text: None)
        self._stream, self._spoken = DecodeStream(skip_special_tokens=True), list[int]()
        self._streamed = 0
        self._began = self._prefill_seconds = self._step_seconds = 0.0
        self._steps = 0

    @property
    def is_full(self) -> bool:
        return len(self.result.tokens) >= self.max_tokens

    def begin(self) -> None:
        self._began = time.perf_counter()

    def prefilled(self, count: int) -> None:
        self._prefill_seconds += time.perf_counter() - self._began
        self.result.prompt_tokens += count
        self.result.time_to_first_token_ms = self.result.time_to_first_token_ms or round(self._prefill_seconds * 1e3, 2)
        self.begin()

    def step(self, feed: Callable[[], torch.Tensor]) -> torch.Tensor:
        """A step's time includes the choice of its token, and not the listener's."""
        logits = feed()
        self._steps += 1
        self._step_seconds += time.perf_counter() - self._began
        self.begin()
        return logits

    def add(self, token: int, is_end: bool) -> None:
        self.result.tokens.append(token)
        if not is_end:
            self._spoken.append(token)
            if not self._may_join_bytes(token):
                self._say(self._stream.step(self._tokenizer, self._spoken[self._streamed :]))
                self._streamed = len(self._spoken)

    def _may_join_bytes(self, token: int) -> bool:
        """Tokens such as ``<0xE2>`` are decoded a run at a time, and a later one can change the text of the whole run.

        A token that has no text does not end the run.
        """
        name = self._tokenizer.id_to_token(token) or ""
        return bool(re.fullmatch("<0x[0-9A-Fa-f]{2}>", name)) or not self._tokenizer.decode([token])

    def finished(self) -> Generation:
        """The stream holds back the bytes of a character that is not whole."""
        whole, result = self._tokenizer.decode(self._spoken, skip_special_tokens=True), self.result
        self._say(whole.removeprefix(result.text) if whole.startswith(result.text) else None)
        result.prefill_tokens_per_second = round(result.prompt_tokens / self._prefill_seconds, 2)
        result.decode_tokens_per_second = round(self._steps / self._step_seconds, 2) if self._steps else 0.0
        return result

    def _say(self, text: str | None) -> None:
        if text:
            self.result.text += text
            before = time.perf_counter()
            self._on_text(text)
            self._began += time.perf_counter() - before
