"""Implement GPTQ (Frantar and others, 2022), aiming at the float model's results although the inputs are rounded."""

from __future__ import annotations

import torch

from etx_plugin_common.simulation.grids import Grid, Rounded
from etx_plugin_common.simulation.products import gram, linear

_BLOCK = 32
_DAMPING, _FEW_ROWS_DAMPING = 0.01, 0.3
# A second round of rounding fits the samples more closely. With this much damping, that also holds for unlike inputs.
_FEW_ROWS_DAMPING_IF_REFINED = 1.5
# A layer compensates this fraction of the earlier layers' error (Arai and Ichikawa, 2025). All of it would overfit.
_COMPENSATED_SHARE = 0.5
_SHRINKS = torch.linspace(0.7, 1.1, 17)
# Among the many weights of a whole row, the largest lies farther out.
_SHRINKS_OF_ROWS = torch.linspace(0.5, 1, 11)
_MOST_REDUNDANCY = 1.25
# A product of fewer rows spends its time reading and writing the sums.
_ROWS_AT_ONCE = 2048


def row_weights(rows: torch.Tensor) -> torch.Tensor:
    """Return a column of factors, with a mean square of 1, that make large rows count for less.

    The first token of a text gives some layers a thousand times the usual input, and would decide their fit alone.
    """
    sizes = rows.norm(dim=1, keepdim=True)
    squares = 1 / sizes.clamp_min(sizes.median() / 4).clamp_min(1e-30)
    return (squares / squares.mean()).sqrt()


class Moments:
    """Sums over a layer's input rows ``x``, and over their differences ``d`` from the float model's rows.

    The sums are kept on ``device``, where the layer is then fitted.
    """

    def __init__(self, width: int, device: str = "cpu") -> None:
        self.count, self.device = 0, device
        self.x, self.d = torch.zeros(width, device=device), torch.zeros(width, device=device)
        self._products = torch.zeros(2 * width, width, device=device)
        self._waiting: list[torch.Tensor] = []
        self._samples: list[tuple[int, torch.Tensor]] = []

    def add(self, given: torch.Tensor, exact: torch.Tensor, factors: torch.Tensor | None = None) -> None:
        """Add the rows of one sample, each multiplied by its one of the ``factors``."""
        both = torch.cat([given, exact - given], 1)
        both = both if factors is None else both.mul_(factors)
        sums = (both if factors is None else both * factors).sum(0).view(2, -1)
        self._samples.append((len(given), sums[0]))
        self.count += len(given)
        self.x += sums[0].to(self.device)
        self.d += sums[1].to(self.device)
        self._waiting.append(both.T)
        if sum(item.shape[1] for item in self._waiting) >= _ROWS_AT_ONCE:
            self._sums()

    @property
    def xx(self) -> torch.Tensor:
        return self._sums()[: len(self.x)]

    @property
    def dx(self) -> torch.Tensor:
        return self._sums()[len(self.x) :]

    def _sums(self) -> torch.Tensor:
        if self._waiting:
            (x, d), self._waiting = torch.cat(self._waiting, 1).to(self.device).chunk(2), []
            self._products[: len(x)] += gram(x)
            self._products[len(x) :] += linear(d, x)
        return self._products

    def redundancy(self) -> float:
        """Return how many rows tell as much about the covariance as one independent row would.

        The patches of a picture are alike, above all in a transformer's late layers. This is the design effect of a
        cluster sample, with the square of the correlation between two rows of one sample.
        """
        mean, pairs = self.x.cpu().double() / self.count, sum(rows * (rows - 1) for rows, _ in self._samples)
        total = float(self.xx.diagonal().cpu().double().sum() - self.count * mean.square().sum())
        between = sum(float((added - rows * mean).square().sum()) for rows, added in self._samples)
        correlation = (between - total) * self.count / (pairs * total) if pairs and between > total > 0 else 0
        return 1 + pairs / self.count * min(correlation, 1) ** 2

    def error(self, weight: torch.Tensor, change: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        """Return how each output's squared error grows if the weight gains ``change`` and the bias ``shift``."""
        weight, change, shift = (item.to(self.device) for item in (weight, change, shift))
        drift = 2 * (change @ self.x - weight @ self.d) + self.count * shift
        return ((linear(change, self.xx) - 2 * linear(weight, self.dx.T)) * change).sum(1) + shift * drift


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
    weight, hessian, drift = weight.to(moments.device), moments.xx.clone(), moments.dx
    if has_bias:
        hessian.addr_(moments.x, moments.x, alpha=-1 / count)
        drift = drift.addr(moments.d, moments.x, alpha=-1 / count)
    # With few rows, chance correlations must count for less. A few huge channels must not drown out the rest.
    diagonal = hessian.diagonal()
    refines = _has_narrow_rows(grid, width) and not is_weight_only
    doubt = (_FEW_ROWS_DAMPING_IF_REFINED if refines else _FEW_ROWS_DAMPING) * width * redundancy / count
    # In very few rows most channels are silent by chance. They would be given errors hundreds of times their own.
    typical = diagonal.mean() if is_weight_only and count < width else diagonal.median()
    diagonal += (_DAMPING + doubt) * typical + doubt * diagonal + 1e-6 * diagonal.mean()
    order = _order(diagonal, grid)
    # The upper Cholesky factor of the inverse is the inverse of the lower factor in the reversed order.
    lower, failed = torch.linalg.cholesky_ex(hessian[order.flip(0)][:, order.flip(0)])
    if failed or not lower.isfinite().all() or not drift.isfinite().all():
        return None
    upper = torch.linalg.solve_triangular(lower, torch.eye(width, device=moments.device), upper=False).flip(0, 1)
    target = weight[:, order]
    if corrects:
        target += _COMPENSATED_SHARE * linear(linear(linear(weight, drift.T)[:, order], upper), upper.T)
    shrinks = torch.ones(1) if is_weight_only and grid.bits >= 8 else None
    codes, scales = _round_columns(target.T.clone(memory_format=torch.contiguous_format), upper, grid, shrinks)
    if refines:
        _round_again(codes, target.T / scales, hessian[order][:, order], grid)
    back = order.argsort()
    groups = (order[:: grid.group] // grid.group).argsort() if grid.group else slice(None)
    rounded = Rounded(grid, codes[back].T.contiguous(), scales[groups].T[..., None].contiguous())
    shift = (weight @ moments.d - (rounded.values() - weight) @ moments.x) / count
    shift = shift.cpu() if has_bias else torch.zeros(len(shift))
    return Rounded(grid, rounded.codes.cpu(), rounded.scales.cpu()), shift


def nearest(weight: torch.Tensor, grid: Grid) -> Rounded:
    """Round each row to the nearest codes, with the scale that gives it the least error."""
    scales = search_scales(weight.T, torch.ones(weight.shape[1]), grid, weight.shape[1])[:, None]
    return Rounded(grid, (weight / scales).round_().clamp_(grid.low, grid.high), scales[..., None])


def _order(sizes: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Return the columns in order of decreasing input magnitude, keeping the columns of each group together."""
    groups = sizes.reshape(-1, grid.group or len(sizes))
    starts = torch.arange(len(groups), device=sizes.device)[:, None] * groups.shape[1]
    within = groups.argsort(dim=1, descending=True, stable=True) + starts
    return within[groups.amax(1).argsort(descending=True, stable=True)].flatten()


def _round_columns(
    columns: torch.Tensor, upper: torch.Tensor, grid: Grid, shrinks: torch.Tensor | None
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


def _round_again(codes: torch.Tensor, wanted: torch.Tensor, hessian: torch.Tensor, grid: Grid) -> None:
    """Give each column in turn its best codes, now that all others are known. This is coordinate descent.

    It mends what clipping left uncompensated. ``wanted`` has the exact weights, in steps of the grid.
    """
    pulls, errors = hessian / hessian.diagonal()[:, None], codes - wanted
    for start in range(0, len(codes), _BLOCK):
        part = slice(start, start + _BLOCK)
        before, inner = codes[part], pulls[part, part]
        best = torch.addmm(before, pulls[part], errors, alpha=-1)
        for index, column in enumerate(best):
            change = column.round_().clamp_(grid.low, grid.high) - before[index]
            best[index + 1 :].addr_(inner[index + 1 :, index], change, alpha=-1)
        errors[part] += best - before
        codes[part] = best


def _has_narrow_rows(grid: Grid, width: int) -> bool:
    """Tell whether a whole row of fewer than 8 bits has one scale, so that its largest weights are clipped."""
    return grid.group == width and grid.bits < 8


def search_scales(
    columns: torch.Tensor, costs: torch.Tensor, grid: Grid, width: int, shrinks: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the scales with the least weighted error. Smaller steps can be worth clipping the largest weight."""
    covering = grid.covering_scales(columns.T)[:, 0]
    covering = covering.amax(0, keepdim=True) if grid.group is None else covering
    best, least = covering, torch.full_like(covering, torch.inf)
    usual = _SHRINKS_OF_ROWS if _has_narrow_rows(grid, width) else _SHRINKS
    for shrink in (usual if shrinks is None else shrinks).tolist():
        steps = grid.storable(covering * shrink, width)
        errors = costs @ (columns / steps).round_().clamp_(grid.low, grid.high).mul_(steps).sub_(columns).square_()
        errors = errors.sum(0, keepdim=True) if grid.group is None else errors
        best, least = torch.where(errors < least, steps, best), torch.minimum(errors, least)
    return best
