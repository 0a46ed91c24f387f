"""Split the weights of an output layer into a coarse half and a fine half, of 4 bits each."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from etx_plugin_common.fitting import compensation, rotations
from etx_plugin_common.fitting.compensation import Moments
from etx_plugin_common.simulation import rotation
from etx_plugin_common.simulation.grids import Grid, Rounded

_LARGEST_BLOCK = 64
# A vocabulary is worked through in parts of this many tokens, to spare memory.
_TOKENS_AT_ONCE = 8192


@dataclass(frozen=True, eq=False)
class Halves:
    """A weight as ``rotate(coarse + fine, block) * factors + mean_row``.

    With ``z = rotate((x - mean_input) * factors, block)``, the layer gives
    ``(coarse + fine) @ z + bias + mean_row @ x``.
    """

    coarse: Rounded
    fine: Rounded
    block: int
    factors: torch.Tensor
    mean_row: torch.Tensor
    mean_input: torch.Tensor
    bias: torch.Tensor


def split(weight: torch.Tensor, grid: Grid, x: torch.Tensor | None, device: str) -> Halves:
    """Return the halves, fitted to the input rows ``x`` if there are enough of those.

    The mean of the rows adds the same to every logit, and the mean of the inputs gives the same in every step. Both are
    large, and are kept out of the 4 bits.
    """
    width, parts, mean_row = weight.shape[1], weight.split(_TOKENS_AT_ONCE), weight.mean(0)
    x = x if x is not None and len(x) >= width else None
    mean_input = torch.zeros(width) if x is None else x.mean(0)
    factors = rotations.balancing_factors([weight.std(0)[None]], torch.ones(width) if x is None else x.var(0))
    block, moments = rotation.largest_block(width, _LARGEST_BLOCK), Moments(width, device)
    if x is not None:
        z = rotation.rotate((x - mean_input) * factors, block)
        moments.add(z, z)

    def rounded(values: torch.Tensor) -> Rounded:
        fitted = None if x is None else compensation.fit(values, grid, moments, False, False)
        return (fitted[0] if fitted else compensation.nearest(values, grid)).packed()

    coarse, fine = [], []
    for part in parts:
        coarse.append(rounded(values := rotation.rotate((part - mean_row) / factors, block)))
        fine.append(rounded(values - coarse[-1].values()))
    bias = weight @ mean_input - mean_row @ mean_input
    return Halves(_joined(coarse), _joined(fine), block, factors, mean_row, mean_input, bias)


def _joined(parts: list[Rounded]) -> Rounded:
    return Rounded(parts[0].grid, torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts]))
