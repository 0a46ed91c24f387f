"""One vector of a text's token vectors, as sentence-transformers computes it."""

from __future__ import annotations

from dataclasses import dataclass

import torch

# By their keys in an older configuration, in the order in which several are joined.
MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    """The first ``skipped`` tokens, a prompt's, are left out. Of the result, ``width`` values are kept, or all."""

    modes: tuple[str, ...]
    normalized: bool = False
    skipped: int = 0
    width: int | None = None

    def __call__(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        parts = [self._pooled(mode, tokens, mask) for mode in self.modes]
        pooled = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        pooled = torch.nn.functional.normalize(pooled, dim=-1) if self.normalized else pooled
        return pooled[:, : self.width] if self.width else pooled

    def _pooled(self, mode: str, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if mode == "cls" and not self.skipped:
            return tokens[:, 0]
        counted = mask * (mask.cumsum(1) > self.skipped) if self.skipped else mask
        if mode in ("cls", "lasttoken"):
            place = (counted if mode == "cls" else counted * mask.cumsum(1)).argmax(1)
            return tokens.gather(1, place[:, None, None].expand(-1, 1, tokens.shape[2]))[:, 0]
        weights = (counted * mask.cumsum(1) if mode == "weightedmean" else counted).to(tokens.dtype)
        if mode == "max":
            return (tokens - (1 - weights[..., None]) * 1e9).amax(1)
        summed, total = torch.bmm(weights[:, None], tokens)[:, 0], weights.sum(1, keepdim=True).clamp(min=1e-9)
        return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
