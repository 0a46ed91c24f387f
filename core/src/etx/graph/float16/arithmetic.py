"""Round and add as a phone does in float16: with no subnormal numbers, and with sums that are no wider."""

from __future__ import annotations

import math

import numpy as np
import torch

from etx.sqnr import decibels

LARGEST, SMALLEST = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)
# Of a layer's results, this many are worked out term by term.
_SUMS = 256


def rounded(x: torch.Tensor) -> torch.Tensor:
    return x.where(x.abs() >= SMALLEST, 0).half().float()


def _decibels(exact: torch.Tensor, near: torch.Tensor) -> float:
    return decibels(float(exact.double().square().sum()), float((near - exact).double().square().sum()))


def largest(x: torch.Tensor) -> float:
    """Return the largest magnitude that is finite."""
    found = max(-float(x.min()), float(x.max()))
    return found if math.isfinite(found) else float(x.nan_to_num(0, 0, 0).abs().max())


def underflows(x: torch.Tensor, floor_db: float) -> bool:
    """Tell whether the SQNR of the finite values, once rounded, is under the floor."""
    values = x.flatten()[:: x.numel() // 65536 | 1].nan_to_num(0, 0, 0)
    if float(values.norm()) > 2 * 10 ** (floor_db / 20) * SMALLEST * math.sqrt(len(values)):
        return False  # Even if each lost as much as one that is flushed to zero can.
    return _decibels(values, rounded(values)) < floor_db


def sum_db(rows: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None = None) -> float:
    """Return the SQNR of ``rows @ weights.T + bias`` when its terms are added one by one in float16."""
    picks = torch.Generator().manual_seed(0)
    row, column = (torch.randint(len(matrix), (_SUMS,), generator=picks) for matrix in (rows, weights))
    start = torch.zeros(_SUMS) if bias is None else bias[column]
    exact = (rows[row].double() * weights[column]).sum(1) + start
    total = start.half().numpy()
    with np.errstate(over="ignore", invalid="ignore"):
        for terms in (rounded(rows[row]) * rounded(weights[column])).T.numpy():
            total = (total + terms).astype(np.float16)
    return _decibels(exact, torch.from_numpy(total))
