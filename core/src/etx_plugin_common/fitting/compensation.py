"""Implement GPTQ (Frantar and others, 2022), aiming at the float model's results although the inputs are rounded."""

from __future__ import annotations

import torch

from etx_plugin_common.simulation.grids import Grid, Rounded

_BLOCK = 128
_DAMPING, _FEW_ROWS_DAMPING = 0.01, 0.3
# A layer compensates this fraction of the earlier layers' error (Arai and Ichikawa, 2025). All of it would overfit.
_COMPENSATED_SHARE = 0.5
_SHRINKS = torch.linspace(0.7, 1.1, 17)
_MOST_REDUNDANCY = 1.25


class Moments:
    """Sums over a layer's input rows ``x``, and over their differences ``d`` from the float model's rows."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self.x, self.d = torch.zeros(width), torch.zeros(width)
        self.xx, self.dx = torch.zeros(width, width), torch.zeros(width, width)
        self._samples: list[tuple[int, torch.Tensor]] = []

    def add(self, given: torch.Tensor, exact: torch.Tensor) -> None:
        """Add the rows of one sample."""
        difference, added = exact - given, given.sum(0)
        self._samples.append((len(given), added))
        self.count += len(given)
        self.x += added
        self.d += difference.sum(0)
        self.xx.addmm_(given.T, given)
        self.dx.addmm_(difference.T, given)

    def redundancy(self) -> float:
        """Return how many rows tell as much about the covariance as one independent row would.

        The patches of a picture are alike, above all in a transformer's late layers. This is the design effect of a
        cluster sample, with the square of the correlation between two rows of one sample.
        """
        mean, pairs = self.x.double() / self.count, sum(rows * (rows - 1) for rows, _ in self._samples)
        total = float(self.xx.diagonal().double().sum() - self.count * mean.square().sum())
        between = sum(float((added - rows * mean).square().sum()) for rows, added in self._samples)
        correlation = (between - total) * self.count / (pairs * total) if pairs and between > total > 0 else 0
        return 1 + pairs / self.count * min(correlation, 1) ** 2

    def error(self, weight: torch.Tensor, change: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        """Return how each output's squared error grows if the weight gains ``change`` and the bias ``shift``."""
        drift = 2 * (change @ self.x - weight @ self.d) + self.count * shift
        return ((change @ self.xx - 2 * weight @ self.dx) * change).sum(1) + shift * drift


def fit(
    weight: torch.Tensor, grid: Grid, moments: Moments, has_bias: bool, is_weight_only: bool
) -> tuple[Rounded, torch.Tensor] | None:
    """Return the rounded matrix and the amount to add to its bias, or None if the moments are unusable.

    If only weights are rounded, there is less to gain, and fitting to a few pictures loses more than that on others.
    So rows that are alike count for less, and correct neither the bias nor earlier layers. And weights of 8 bits are
    not clipped.
    """
    width, count, redundancy = weight.shape[1], moments.count, moments.redundancy() if is_weight_only else 1
    corrects = redundancy < _MOST_REDUNDANCY
    has_bias &= corrects
    hessian, drift = moments.xx.clone(), moments.dx
    if has_bias:
        hessian.addr_(moments.x, moments.x, alpha=-1 / count)
        drift = drift.addr(moments.d, moments.x, alpha=-1 / count)
    # With few rows, chance correlations must count for less. A few huge channels must not drown out the rest.
    diagonal = hessian.diagonal()
    doubt = _FEW_ROWS_DAMPING * width * redundancy / count
    # In very few rows most channels are silent by chance. They would be given errors hundreds of times their own.
    typical = diagonal.mean() if is_weight_only and count < width else diagonal.median()
    diagonal += (_DAMPING + doubt) * typical + doubt * diagonal + 1e-6 * diagonal.mean()
    order = _order(diagonal, grid)
    # The upper Cholesky factor of the inverse is the inverse of the lower factor in the reversed order.
    lower, failed = torch.linalg.cholesky_ex(hessian[order.flip(0)][:, order.flip(0)])
    if failed or not lower.isfinite().all() or not drift.isfinite().all():
        return None
    upper = torch.linalg.solve_triangular(lower, torch.eye(width), upper=False).flip(0, 1)
    target = weight[:, order]
    if corrects:
        target += _COMPENSATED_SHARE * (weight @ drift)[:, order] @ upper.T @ upper
    shrinks = torch.ones(1) if is_weight_only and grid.bits >= 8 else _SHRINKS
    codes, scales = _round_columns(target.T.contiguous(), upper, grid, shrinks)
    back = order.argsort()
    groups = (order[:: grid.group] // grid.group).argsort() if grid.group else slice(None)
    rounded = Rounded(grid, codes[back].T.contiguous(), scales[groups].T[..., None].contiguous())
    shift = (weight @ moments.d - (rounded.values() - weight) @ moments.x) / count
    return rounded, shift if has_bias else torch.zeros_like(shift)


def _order(sizes: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Return the columns in order of decreasing input magnitude, keeping the columns of each group together."""
    groups = sizes.reshape(-1, grid.group or len(sizes))
    within = groups.argsort(dim=1, descending=True, stable=True) + torch.arange(len(groups))[:, None] * groups.shape[1]
    return within[groups.amax(1).argsort(descending=True, stable=True)].flatten()


def _round_columns(
    columns: torch.Tensor, upper: torch.Tensor, grid: Grid, shrinks: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Round the columns one by one, and let the later columns compensate the error of each.

    A group's scales are chosen when its first column is reached. The result is the codes and the scales.
    """
    width = len(columns)
    group, pivots = grid.group or width, upper.diagonal()
    spread = upper / pivots[:, None]
    codes, scales = torch.empty_like(columns), []
    for first in range(0, width, group):
        part = slice(first, first + group)
        scales.append(steps := search_scales(columns[part], pivots[part] ** -2, grid, width, shrinks))
        for start in range(first, first + group, _BLOCK):
            end = min(start + _BLOCK, first + group)
            for index in range(start, end):
                column = columns[index]
                torch.div(column, steps, out=codes[index]).round_().clamp_(grid.low, grid.high)
                column.addcmul_(codes[index], steps, value=-1)  # The column now holds its error.
                columns[index + 1 : end].addr_(spread[index, index + 1 : end], column, alpha=-1)
            columns[end:].addmm_(spread[start:end, end:].T, columns[start:end], alpha=-1)
    return codes, torch.stack(scales)


def search_scales(
    columns: torch.Tensor, costs: torch.Tensor, grid: Grid, width: int, shrinks: torch.Tensor = _SHRINKS
) -> torch.Tensor:
    """Return the scales with the least weighted error. Smaller steps can be worth clipping the largest weight."""
    covering = grid.covering_scales(columns.T)[:, 0]
    covering = covering.amax(0, keepdim=True) if grid.group is None else covering
    best, least = covering, torch.full_like(covering, torch.inf)
    for shrink in shrinks:
        steps = grid.storable(covering * shrink, width)
        errors = costs @ (columns / steps).round_().clamp_(grid.low, grid.high).mul_(steps).sub_(columns).square_()
        errors = errors.sum(0, keepdim=True) if grid.group is None else errors
        best, least = torch.where(errors < least, steps, best), torch.minimum(errors, least)
    return best
