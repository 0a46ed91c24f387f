"""TOSA's TABLE and RESCALE, bit for bit, on NumPy arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

import etx

RESCALE_TYPES = ("int8", "int16", "int32")


@dataclass(frozen=True)
class Quantization:
    """A code ``c`` from ``low`` to ``high`` stands for ``(c - zero_point) * scale``."""

    scale: float
    zero_point: int
    low: int
    high: int
    dtype: str


def table(codes: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """An int8 table looks up. An int16 table interpolates, and gives an int32 with 7 fractional bits."""
    if entries.dtype == np.int8:
        return entries[codes.astype(np.int32) + 128]
    index, fraction = np.divmod(codes.astype(np.int32) + 32768, 128)
    knots = entries.astype(np.int32)
    return knots[index] * 128 + (knots[index + 1] - knots[index]) * fraction


def multiplier_and_shift(scale: float) -> tuple[int, int]:
    """``scale`` as a 31-bit multiplier over a power of two."""
    mantissa, exponent = math.frexp(scale)
    multiplier, shift = round(mantissa * 2**31), 31 - exponent
    if multiplier == 2**31:
        multiplier, shift = 2**30, shift - 1
    return (multiplier >> min(31, shift - 62), 62) if shift > 62 else (multiplier, shift)


def rescale(codes: np.ndarray, scale: float, input_zero_point: int, output_zero_point: int, dtype: str) -> np.ndarray:
    """With single rounding: halves go up. The result saturates."""
    multiplier, shift = multiplier_and_shift(scale)
    scaled = ((codes.astype(np.int64) - input_zero_point) * multiplier + (1 << (shift - 1))) >> shift
    limits = np.iinfo(dtype)
    return np.clip(scaled + output_zero_point, limits.min, limits.max).astype(dtype)


def check_rescale(source: Quantization, result: Quantization, where: str) -> None:
    """Refuse what TOSA forbids, or leaves unpredictable."""

    def refuse(problem: str, remedy: str) -> etx.ExportError:
        return etx.ExportError(
            f"The change of scale at {where} cannot be a TOSA RESCALE: {problem}.", remedy, code="lowering-failed"
        )

    for role, side in (("input", source), ("output", result)):
        if side.dtype not in RESCALE_TYPES:
            raise refuse(f"its {role} is {side.dtype}", f"Quantize to one of: {', '.join(RESCALE_TYPES)}.")
        if side.dtype != "int8" and side.zero_point:
            problem = f"its {side.dtype} {role} has the zero point {side.zero_point}, which must be 0"
            raise refuse(problem, "Quantize symmetrically.")
        if not -128 <= side.zero_point <= 127:
            problem = f"its int8 {role} has the zero point {side.zero_point}, which must be within -128..127"
            raise refuse(problem, "Correct the quantizer.")
    scale = source.scale / result.scale if result.scale else math.inf
    shift = multiplier_and_shift(scale)[1] if 0 < scale < math.inf else 0
    # An int32 input is an accumulator, whose values are far from its type's limits.
    reach = 0 if source.dtype == "int32" else max(source.high - source.zero_point, source.zero_point - source.low)
    if shift < 2 or reach >= 2 ** (shift - 1):
        raise refuse(f"the factor {scale:g} is out of range", "Calibrate on inputs that exercise that part.")
