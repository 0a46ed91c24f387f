"""Guess the next tokens of a text from what followed the same words earlier in it."""

from __future__ import annotations

import collections
from collections.abc import Sequence

# The program gives logits for 8 tokens, of which one is known.
_MOST_GUESSES = 7
_MOST_PLACES = 8
# Attention reads the cache in blocks of this many slots. Within one, a token has the very sums that it has alone.
_BLOCK = 32


class Guesser:
    """It is for one text, which may only grow."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
        self._read = 1

    def guess(self, tokens: Sequence[int], most: int) -> list[int]:
        """Return at most ``most`` tokens. Each wrong guess costs time, so a longer match gets more guesses."""
        last = len(tokens) - 1
        for end in range(self._read, last):
            self._ends[tokens[end - 1], tokens[end]].append(end)
        self._read = max(self._read, last)

        def matched(end: int) -> int:
            longest = min(end, _MOST_GUESSES) + 1
            return next((back for back in range(longest) if tokens[end - back] != tokens[last - back]), longest)

        places = self._ends.get((tokens[last - 1], tokens[last]), [])[-_MOST_PLACES:]
        length, end = max(((matched(end), end) for end in places), default=(1, 0))
        return list(tokens[end + 1 : end + 1 + min(length - 1, most, _BLOCK - 1 - last % _BLOCK)])
