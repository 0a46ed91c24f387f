"""Cut a long recording into windows. This is arithmetic only."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np


def windows(waveform: np.ndarray, length: int, rate: int) -> Iterator[np.ndarray]:
    """Each ends in the quietest fifth of a second of its last quarter, so that as a rule no word is cut."""
    pause, searched = max(rate // 5, 1), length // 4
    while len(waveform) > length:
        energy = np.cumsum(np.square(waveform[length - searched : length], dtype=np.float64))
        quietest = int(np.argmin(energy[pause:] - energy[:-pause])) if searched > pause else 0
        end = length - searched + quietest + pause // 2
        yield waveform[:end]
        waveform = waveform[end:]
    yield waveform


def windows_of_blocks(blocks: Iterable[np.ndarray], length: int, rate: int) -> Iterator[np.ndarray]:
    """The same windows, in float32, of a recording that arrives in parts."""
    rest = np.empty(0, np.float32)
    for block in blocks:
        *whole, rest = windows(np.concatenate([rest, block], dtype=np.float32), length, rate)
        yield from whole
    yield rest
