"""Replace the functions of torch that read a tensor's value as they run, with ones that keep it a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _equal(input: Tensor, other: Tensor) -> Tensor | bool:
    return input.shape == other.shape and (input == other).all()


def _allclose(*args: Any, **kwargs: Any) -> Tensor:
    return torch.isclose(*args, **kwargs).all()


def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    if not isinstance(start, Tensor):
        return torch.narrow(input, dim, start, length)
    return input.index_select(dim, torch.arange(length) + torch.where(start < 0, start + input.shape[dim], start))


def _cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    rows = torch.atleast_2d(input if input.is_floating_point() else input.float())
    weights = torch.ones(rows.shape[1], dtype=rows.dtype)
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given
    total = weights.sum()
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    return (centred @ (centred * weights).T / freedom.clamp(min=0)).squeeze()


def _corrcoef(input: Tensor) -> Tensor:
    covariances = _cov(input)
    if not covariances.dim():
        return covariances / covariances
    deviations = covariances.diagonal().sqrt()
    return (covariances / deviations[:, None] / deviations).clamp(-1, 1)


def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor:
    if not isinstance(num_classes, int) or num_classes != -1:
        return torch.nn.functional.one_hot(tensor, num_classes)
    return (tensor[..., None] == torch.arange(tensor.max().item() + 1)).long()


_BY_NAME: dict[str, Any] = {
    "equal": _equal,
    "allclose": _allclose,
    "narrow": _narrow,
    "cov": _cov,
    "corrcoef": _corrcoef,
}
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    getattr(owner, name): function for name, function in _BY_NAME.items() for owner in (torch, torch.Tensor)
}
REPLACEMENTS[torch.nn.functional.one_hot] = _one_hot
