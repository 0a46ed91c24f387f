"""These observers choose 16-bit ranges. Their ``min_val`` and ``max_val`` stay what the samples showed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torchao.quantization.pt2e import MinMaxObserver

from etx_plugin_qualcomm.quantization.masks import ABSORBING, HUGE

# This costs one bit of sixteen, and a single clipped value can cost far more.
_HEADROOM = 2
# A tensor of zeros gets an ordinary range, since QNN fails on an operator whose scales lie too far apart.
_FOR_ZEROS = (-1 / 128, 1 / 128)
# A score this far below the highest gets a weight under half of a 16-bit step.
_MARGIN = 12.0


class WideObserver(MinMaxObserver):
    """An observer whose range has room for values twice as large as those of the samples."""

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        plain = MinMaxObserver(
            self.dtype, self.qscheme, quant_min=self.quant_min, quant_max=self.quant_max, eps=float(self.eps)
        )
        if self.min_val <= self.max_val:
            plain(torch.tensor(ends if any(ends := self._ends()) else _FOR_ZEROS) * _HEADROOM)
        return plain.calculate_qparams()

    def _ends(self) -> tuple[float, float]:
        return float(self.min_val), float(self.max_val)


@dataclass
class Scores:
    """The lowest and the highest unmasked value that any masked tensor of a graph has held."""

    least: float = 0.0
    most: float = 0.0

    def __deepcopy__(self, _memo: Any) -> Scores:
        return self  # torchao copies the specifications, and all the observers must share this.


class MaskObserver(WideObserver):
    """An observer whose range ends just far enough below the scores, if it has seen a mask's huge number.

    ``is_last`` says that a softmax reads the tensor, so that no more scores are added to it.
    """

    def __init__(self, scores: Scores, is_last: bool, **settings: Any) -> None:
        super().__init__(**settings)
        self._scores, self._is_last, self._unmasked = scores, is_last, torch.zeros(2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        super().forward(x)
        self._unmasked = torch.stack(torch.cat([x.masked_fill(x <= HUGE, 0).flatten(), self._unmasked]).aminmax())
        if self.min_val <= HUGE:
            self._scores.least = min(self._scores.least, float(self._unmasked[0]))
            self._scores.most = max(self._scores.most, float(self._unmasked[1]))
        return x

    def _ends(self) -> tuple[float, float]:
        if self.min_val > HUGE:
            return super()._ends()
        # A mask of this value takes even the highest score of all to well under the lowest.
        least, most = self._scores.least, self._scores.most
        lowest = least - most - _MARGIN
        if self._is_last:
            # A row that is masked throughout must act as in float32. There an absorbing mask makes its scores equal,
            # which saturation does here, and any other mask leaves their differences.
            lowest += most if self.min_val < ABSORBING else least
        return lowest, float(self._unmasked[1])
