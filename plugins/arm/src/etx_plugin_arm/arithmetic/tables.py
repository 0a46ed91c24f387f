"""The entries of a TOSA TABLE for a function. Pure arithmetic.

Inf, and so a pole, gives the highest or lowest code that the table can. NaN gives the code of zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import etx
from etx_plugin_arm.arithmetic.integer import Quantization

Function = Callable[[np.ndarray], np.ndarray]

# Neighbouring entries of an int16 table must differ by an int16.
_STEP = 32767
# RESCALE is defined only for results under 2**29 when its factor is a power of two.
_INT32_REACH = 2**29 - 2**14
# How much an error counts outside the calibrated range.
_UNSEEN = 1 / 64
_FRACTIONS = np.arange(128) / 128


@dataclass(frozen=True)
class Table:
    """An int16 table's result, times ``scale``, is the output's code. An int8 table needs no RESCALE."""

    entries: np.ndarray
    scale: float | None = None


def build(
    function: Function, source: Quantization, result: Quantization, seen: tuple[float, float] | None = None
) -> Table:
    """``seen`` is the range of inputs that calibration saw, where an int16 table is fitted most closely."""
    if (source.dtype, result.dtype) == ("int8", "int8"):
        values = function(_real(np.arange(-128, 128), source))
        return Table(np.rint(_codes(values, result)).astype(np.int8))
    if source.dtype != "int16" or result.dtype not in ("int16", "int32"):
        raise etx.ExportError(
            f"A TOSA TABLE cannot turn {source.dtype} into {result.dtype}.",
            "Quantize that operator from int8 to int8, or from int16 to int16 or int32.",
            code="lowering-failed",
        )
    # The last knot stands one past the highest code.
    inputs = _real(np.arange(-32768, 32769), source, beyond=source.high == 32767)
    values = function(inputs)
    wanted = _codes(values, result)
    low, high = seen or (-math.inf, math.inf)
    is_seen = (inputs >= low - source.scale) & (inputs <= high + source.scale) & np.isfinite(values)
    if np.abs(wanted[is_seen]).max(initial=0) > _INT32_REACH:
        raise etx.ExportError(
            "A TOSA TABLE cannot give int32 codes of 2**29 or more.",
            "Use a coarser output scale.",
            code="lowering-failed",
        )
    wanted = wanted.clip(-_INT32_REACH, _INT32_REACH)
    shift = _shift(np.append(wanted[np.isfinite(values)], 0))
    unit = 2.0**shift
    limits = max(-32768, math.ceil(result.low / unit)), min(32767, math.floor(result.high / unit))
    if result.dtype == "int32":
        limits = max(limits[0], -(_INT32_REACH >> shift)), min(limits[1], _INT32_REACH >> shift)
    weights = np.where(is_seen, 1.0, np.where(np.isnan(values), 0.0, _UNSEEN))
    knots = _fit((wanted / unit).clip(*limits), weights, limits, pinned=np.isinf(values[::128]))
    return Table(knots.astype(np.int16), unit / 128)


def _real(codes: np.ndarray, source: Quantization, beyond: bool = False) -> np.ndarray:
    """Rounded to float32 as PyTorch dequantizes, so that both put a step such as floor's at the same code."""
    offsets = (codes.clip(source.low, source.high + beyond) - source.zero_point).astype(np.float32)
    return (offsets * np.float32(source.scale)).astype(np.float64)


def _codes(values: np.ndarray, result: Quantization) -> np.ndarray:
    """Not yet rounded."""
    with np.errstate(over="ignore"):
        codes = np.where(np.isnan(values), 0.0, values) / result.scale + result.zero_point
    return codes.clip(result.low, result.high)


def _shift(wanted: np.ndarray) -> int:
    """The fewest bits to drop so that every value fits in 16 signed bits."""
    shift = 0
    while round(wanted.max() / 2**shift) > 32767 or round(wanted.min() / 2**shift) < -32768:
        shift += 1
    return shift


def _fit(wanted: np.ndarray, weights: np.ndarray, limits: tuple[int, int], pinned: np.ndarray) -> np.ndarray:
    """Start from knots on the curve, and move them until the largest error beside each stops falling.

    The chords of a curve all err to one side, so the best knots lie off it and halve the error. No move may
    leave the squared error above that of the start: round a jump, that would spoil many codes to help one.
    """
    goal, weight = wanted[:-1].reshape(512, 128), weights[:-1].reshape(512, 128)

    def interpolated(knots: np.ndarray) -> np.ndarray:
        return knots[:-1, None] + np.diff(knots)[:, None] * _FRACTIONS

    def beside(by_segment: np.ndarray) -> np.ndarray:
        return np.append(by_segment, 0) + np.append(0, by_segment)

    def costs(knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors = (interpolated(knots) - goal) * weight
        squares = errors * errors
        # A high power of each segment's worst error: like the larger of the two, but the smaller still counts.
        return beside(squares.max(1) ** 8), beside(squares.sum(1))

    def worst(knots: np.ndarray) -> float:
        return float((np.abs(np.floor(interpolated(knots) + 0.5) - goal) * weight).max())

    start = _legal(np.rint(wanted[::128]).clip(*limits), weights)
    knots = start.copy()
    cost, allowed = costs(knots)
    largest = int(math.log2(max(worst(start), 1)))
    for step in [2**power for power in range(largest, -1, -1) for _ in range(3)]:
        for parity, sign in ((0, 1), (1, 1), (0, -1), (1, -1)):
            # Every other knot has two segments to itself, so these moves do not affect each other.
            moved = knots.copy()
            moved[parity::2] = (moved[parity::2] + sign * step).clip(*limits)
            new, squares = costs(moved)
            is_legal = beside(np.abs(np.diff(moved)) > _STEP) == 0
            knots = np.where((new < cost) & (squares <= allowed) & is_legal & ~pinned, moved, knots)
            cost = costs(knots)[0]
    return knots if worst(knots) <= worst(start) else start


def _legal(knots: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Shorten steps that are too tall, working outwards from the middle of what matters most."""
    middle = int(np.median(np.flatnonzero(weights == weights.max()))) // 128
    for index in (*range(middle + 1, 513), *range(middle - 1, -1, -1)):
        inner = knots[index - 1 if index > middle else index + 1]
        knots[index] = min(max(knots[index], inner - _STEP), inner + _STEP)
    return knots
