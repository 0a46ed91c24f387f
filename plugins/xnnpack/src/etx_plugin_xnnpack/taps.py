"""Cover a large kernel's taps with small dilated kernels. This is arithmetic only."""

from __future__ import annotations

import functools
import itertools

# XNNPACK has depthwise kernels for these numbers of taps, and pads a kernel up to the next. Past the last, it runs
# a general convolution for each channel, which is twenty times slower.
KERNELS = (3, 4, 9, 25)
# What adding a piece's result costs, in taps; and the copy that a piece off the centre needs of its input.
_ADDITION, _COPY = 5, 8

# The rows and the columns of a piece.
Piece = tuple[range, range]


@functools.cache
def cover(height: int, width: int) -> list[Piece]:
    """Pieces that hold every tap, some perhaps twice, at the least cost that a greedy search finds."""
    pieces = [
        piece
        for piece in itertools.product(_runs(height), _runs(width))
        if len(piece[0]) * len(piece[1]) <= KERNELS[-1]
    ]
    bits = {piece: sum(1 << (row * width + column) for row, column in itertools.product(*piece)) for piece in pieces}

    def cost(piece: Piece) -> int:
        is_centred = (piece[0][0] + piece[0][-1], piece[1][0] + piece[1][-1]) == (height - 1, width - 1)
        taps = next(size for size in KERNELS if size >= len(piece[0]) * len(piece[1]))
        return taps + _ADDITION + (0 if is_centred else _COPY)

    costs = {piece: cost(piece) for piece in pieces}

    def greedy(first: Piece) -> list[Piece]:
        chosen, left = [first], (1 << height * width) - 1 & ~bits[first]
        while left:
            chosen.append(max(pieces, key=lambda piece: (bits[piece] & left).bit_count() / costs[piece]))
            left &= ~bits[chosen[-1]]
        return chosen

    starts = sorted(pieces, key=lambda piece: -bits[piece].bit_count() / costs[piece])
    return min(map(greedy, starts[: 30 if height * width <= 121 else 1]), key=lambda found: sum(map(cost, found)))


def _runs(size: int) -> list[range]:
    """Evenly spaced taps about the centre, which need only the convolution's own padding; and plain blocks."""
    centred = [
        range(start, size - start, step)
        for start in range((size + 1) // 2)
        for step in range(1, size + 1)
        if (size - 1 - 2 * start) % step == 0
    ]
    blocks = [range(start, min(start + length, size)) for length in (5, 25) for start in range(0, size, length)]
    return list(dict.fromkeys([*centred, *blocks]))
