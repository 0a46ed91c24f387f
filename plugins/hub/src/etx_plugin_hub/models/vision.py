"""What the image models share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torchvision.transforms.functional import center_crop

from etx_plugin_hub.model import BUILTIN, Modality, Sizes, fitted
from etx_plugin_hub.readers import images, sources


class Steps(NamedTuple):
    """A model's own preprocessing at one size. ``apply`` may give more than that size, whose centre is then taken."""

    apply: Callable[[Image.Image], torch.Tensor]
    described: Mapping[str, Any]


def modality(name: str, shape: Sequence[int], steps_at: Callable[[int, int], Steps]) -> Modality:
    """``shape`` is the model's own, and ``steps_at(height, width)`` its preprocessing for that size or another."""
    steps_at = functools.cache(steps_at)

    def encode(image: Image.Image, sizes: Sizes) -> dict[str, torch.Tensor]:
        channels, height, width = map(fitted, sizes, shape)
        pixels = steps_at(height, width).apply(image.convert("L") if channels == 1 else image)
        return {name: center_crop(pixels, [height, width])[None].contiguous()}

    def describe(sizes: Sizes) -> Mapping[str, Any]:
        _, height, width = map(fitted, sizes, shape)
        return steps_at(height, width).described

    return Modality(
        sources.Source("images", images.SUFFIXES, lambda file, *_: images.read(file)), encode, _builtin, describe
    )


def _builtin() -> Iterator[Image.Image]:
    return (image for path in sorted(BUILTIN.glob("*.jpg")) for image in images.read(path))
