"""``-M camera=true``: an image model that takes uint8 pixels, channels last, and normalizes them itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image

import etx
from etx_plugin_hub.model import Modality, Sizes

# Settings that are now the program's business.
_FOLDED = ("mean", "std", "rescale", "normalize", "flip_channel_order", "data_format", "include_top")


def adapted(module: torch.nn.Module, modality: Modality, shape: Sizes) -> tuple[Modality, Sizes]:
    """Change ``module``, and give the modality and the sizes that it then has. Its layers keep their names."""

    def colour_of(colour: tuple[int, int, int]) -> torch.Tensor:
        (pixels,) = modality.encode(Image.new("RGB", (256, 256), colour), shape).values()
        return pixels[0, :, pixels.shape[2] // 2, pixels.shape[3] // 2].double()

    # Each library spells its normalization in another way, so it is read from what it does.
    black, white, red = map(colour_of, [(0, 0, 0), (255, 255, 255), (255, 0, 0)])
    is_reversed = len(red) > 1 and bool(red[0] == black[0])
    spread = 1 / (white - black)
    if not spread.isfinite().all() or (spread <= 0).any():
        raise _not_linear()
    first = etx.CameraInput((-black * spread).tolist(), spread.tolist(), reverse_channels=is_reversed)

    def encode(image: Image.Image, sizes: Sizes) -> dict[str, torch.Tensor]:
        ((name, normalized),) = modality.encode(image, _channels_first(sizes)).items()
        levels = (normalized.permute(0, 2, 3, 1) - black) * spread * 255
        if not -0.5 <= levels.min() <= levels.max() <= 255.5:
            raise _not_linear()
        return {name: (levels.flip(3) if is_reversed else levels).round().to(torch.uint8).contiguous()}

    def describe(sizes: Sizes) -> Mapping[str, Any]:
        steps = modality.describe(_channels_first(sizes))
        left = {key: value for key, value in steps.items() if not any(part in key for part in _FOLDED)}
        return {**left, "pixels": f"uint8, channels last, {'RGB' if len(red) > 1 else 'grey'}"}

    def before(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return tuple(map(first, args)), {name: first(value) for name, value in kwargs.items()}

    module.camera_input = first
    module.register_forward_pre_hook(before, with_kwargs=True)
    return dataclasses.replace(modality, encode=encode, describe=describe), (*shape[1:], shape[0])


def _channels_first(sizes: Sizes) -> Sizes:
    return (sizes[-1], *sizes[:-1])


def _not_linear() -> etx.UsageError:
    return etx.UsageError(
        "This model's preprocessing does more to a colour than scale and shift it, so it cannot be folded in.",
        "Drop camera=true.",
        code="bad-option",
    )
