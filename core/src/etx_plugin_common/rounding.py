"""``common/rounding``: round weights better than to nearest, with no samples.

The inputs of a layer tend to share a mean, and neighbouring pixels to be alike. So the errors of a kernel, and those of
a row, should add up to nothing (Guo and others, 2022). A few weights that lie halfway are rounded the other way for
that.
"""

from __future__ import annotations

import torch

from etx_plugin_common.fitting.compensation import search_scales
from etx_plugin_common.fitting.start import fitting_pass
from etx_plugin_common.simulation.grids import Grid, Rounded
from etx_plugin_common.simulation.network import Network


@fitting_pass
def run(network: Network) -> None:
    for layer in network.layers.values():
        if layer.rounded is not None and layer.is_own and layer.rounded.grid.group:
            layer.rounded = _rounded(layer.exact(), layer.rounded).packed()


def _rounded(weight: torch.Tensor, nearest: Rounded) -> Rounded:
    grid, scales = nearest.grid, nearest.scales
    groups = grid.grouped(weight)
    if grid.bits < 8:  # With more levels, clipping the largest weight gains next to nothing.
        columns = groups.flatten(0, 1).T
        scales = search_scales(columns, torch.ones(len(columns)), grid, weight[0].numel()).reshape(scales.shape)
    steps = groups / scales
    codes = steps.round().clamp_(grid.low, grid.high)
    taps = weight[0, 0].numel()
    if taps == 1 or len(scales[0]) > 1:
        totals = ((steps - codes) * scales).sum((1, 2)) / scales.mean((1, 2))
        steps, codes = steps.flatten(1), codes.flatten(1)
        codes += _moves(steps - codes, totals.round(), codes, grid)
    else:
        steps, codes = steps.unflatten(-1, (-1, taps)), codes.unflatten(-1, (-1, taps))
        totals = (steps - codes).sum(-1)
        left = totals - totals.round()
        codes += _moves(steps - codes, totals.round() + _moves(left, left.sum(-1).round_()), codes, grid)
    return Rounded(grid, codes.reshape(weight.shape), scales)


def _moves(
    errors: torch.Tensor, counts: torch.Tensor, codes: torch.Tensor | None = None, grid: Grid | None = None
) -> torch.Tensor:
    """Return -1, 0 or 1 for each error, such that the last axis adds up to ``counts`` at the least cost.

    No code is moved off the grid.
    """
    signs = counts.sign()[..., None]
    gains = errors * signs
    if codes is not None and grid is not None:
        gains.masked_fill_((codes + signs > grid.high) | (codes + signs < grid.low), -1)
    best, places = gains.topk(min(int(counts.abs().max()), errors.shape[-1]))
    is_moved = (torch.arange(best.shape[-1]) < counts.abs()[..., None]) & (best > 0)
    return torch.zeros_like(errors).scatter_(-1, places, is_moved * signs)
