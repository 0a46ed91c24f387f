"""``CameraInput`` is a first layer that lets an image model take a camera's pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from etx.errors import UsageError


class CameraInput(torch.nn.Module):
    """This layer converts uint8 pixels of shape ``[batch, height, width, channels]`` to an image model's input.

    It returns ``(pixels / 255 - mean) / std``, channels first. ``mean`` and ``std`` have one value, or one for each of
    the model's channels. With ``reverse_channels``, a model that was trained on BGR takes RGB.
    """

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self, mean: float | Sequence[float] = 0.0, std: float | Sequence[float] = 1.0, *, reverse_channels: bool = False
    ) -> None:
        super().__init__()
        means, spreads = (torch.as_tensor(values, dtype=torch.float64).flatten() for values in (mean, std))
        if not (means.isfinite().all() and ((spreads > 0) & (spreads < math.inf)).all()):
            raise UsageError(f"The mean is {mean} and the std {std}.", "Give finite numbers, and a std over 0.")
        self.register_buffer("mean", (255 * means).float(), persistent=False)
        self.register_buffer("scale", (1 / (255 * spreads)).float(), persistent=False)
        self.reverse_channels = reverse_channels

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        counts = {len(self.mean), len(self.scale)} - {1}
        if pixels.dtype != torch.uint8 or pixels.dim() != 4 or any(count != pixels.shape[3] for count in counts):
            raise UsageError(
                f"CameraInput takes uint8 of shape [batch, height, width, {max(counts, default='channels')}], "
                f"but got {str(pixels.dtype).removeprefix('torch.')} of shape {list(pixels.shape)}.",
                "Give the example and the samples as a camera gives them.",
                code="bad-input",
            )
        x, (*_, width, channels) = pixels.float(), pixels.shape
        x = torch.cat(x.split(1, 3)[::-1], 3) if self.reverse_channels else x
        mean, scale = self.mean.expand(channels), self.scale.expand(channels)
        if isinstance(width, int):  # A backend's loop over three values at a time would take ten times as long.
            x, mean, scale = x.flatten(2), mean.repeat(width), scale.repeat(width)
        return ((x - mean) * scale).reshape(pixels.shape).permute(0, 3, 1, 2)
