"""Compute a signal-to-noise ratio in decibels."""

import math

# Strict JSON has no infinity, so equal outputs score this value, and a NaN scores its negative.
CEILING_DB = 200.0


def decibels(signal: float, noise: float) -> float:
    """Return the ratio of two powers, such as sums of squares, in decibels from -200 to 200.

    The result is 200 if there is no noise. It is -200 if the noise is infinite or NaN, or if there is no signal.
    """
    if noise == 0:
        return CEILING_DB
    if signal == 0 or not math.isfinite(noise):
        return -CEILING_DB
    return max(-CEILING_DB, min(CEILING_DB, 10 * math.log10(signal / noise)))
