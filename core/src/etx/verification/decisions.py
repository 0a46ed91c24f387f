"""Measure top-1 agreement on confident predictions only. At a near tie, any rounding may choose the other class."""

from __future__ import annotations

import torch

from etx.verification.error_stats import ErrorStats

# The top two logits are a near tie if their gap is under both this share of the usual spread and this many nats.
_SHARE_OF_SPREAD, _NATS = 0.2, 0.5
# A class that is this far below the best has been masked.
_MASKED_NATS = 1000
_MAX_ROWS, _MAX_CLASSES = 4096, 1024


class Decisions:
    """This collects the top-1 decisions of one output of logits or probabilities, over any number of samples."""

    def __init__(self) -> None:
        # Each tensor has three rows: the gap between the top two, the spread, and whether the program agrees.
        self._seen: list[torch.Tensor] = []

    def add(self, expected: torch.Tensor, actual: torch.Tensor, class_axis: int) -> None:
        if not expected.numel() or expected.size(class_axis) < 2:
            return
        wanted, got = (x.movedim(class_axis, -1).reshape(-1, x.size(class_axis)) for x in (expected, actual))
        wanted, got = (x[:: len(x) // _MAX_ROWS + 1].float() for x in (wanted, got))
        if wanted.min() >= 0 and (wanted.sum(-1) - 1).abs().max() < 0.02:
            wanted = wanted.log()
        best, second = wanted.topk(2).values.unbind(-1)
        some = wanted[:, :: wanted.size(1) // _MAX_CLASSES + 1] - best[:, None]
        some = some.where(some > -_MASKED_NATS, torch.nan)
        spread = (some - some.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
        agrees = wanted.gather(1, got.argmax(-1, keepdim=True))[:, 0] >= best
        self._seen.append(torch.stack([best - second, spread, agrees]))

    def clear(self) -> ErrorStats:
        """Return the number of decisions that are not near ties, and how many of those the program agrees with."""
        if not self._seen:
            return ErrorStats()
        gaps, spreads, agrees = torch.cat(self._seen, 1)
        usual = float(spreads.nanmedian())
        is_clear = gaps > (min(_SHARE_OF_SPREAD * usual, _NATS) if usual > 0 else _NATS)
        return ErrorStats(agreed=int(agrees[is_clear].sum()), decisions=int(is_clear.sum()))
