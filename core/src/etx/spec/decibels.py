"""The ratio of a signal to its noise, in decibels."""

import math

# Equal outputs score this, and a NaN scores its negative, because strict JSON has no infinity.
CEILING_DB = 200.0


def decibels(signal: float, noise: float) -> float:
    """Return the ratio of two powers, such as sums of squares, in decibels from -200 to 200.

    No noise gives 200. Noise that is infinite or NaN gives -200, and so does noise without a signal.
    """
    if noise == 0:
        return CEILING_DB
    if signal == 0 or not math.isfinite(noise):
        return -CEILING_DB
    return max(-CEILING_DB, min(CEILING_DB, 10 * math.log10(signal / noise)))
