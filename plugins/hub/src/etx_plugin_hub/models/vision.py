"""What the image models share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import normalize, to_tensor

from etx_plugin_hub.model import BUILTIN, Modality, Sizes, fitted
from etx_plugin_hub.readers import images


def modality(
    name: str, shape: Sequence[int], own: Callable[[Image.Image], torch.Tensor], preprocessing: dict[str, Any]
) -> Modality:
    """``own`` is the model's processor, which gives ``shape``. At another size, an image is cut to fill it."""

    def encode(image: Image.Image, sizes: Sizes) -> dict[str, torch.Tensor]:
        channels, height, width = map(fitted, sizes, shape)
        image = image.convert("L") if channels == 1 else image
        if (height, width) == tuple(shape[1:]):
            return {name: own(image)[None]}
        pixels = to_tensor(ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC))
        return {name: normalize(pixels, preprocessing["mean"], preprocessing["std"])[None]}

    return Modality("images", images.SUFFIXES, images.read, encode, _builtin)


def _builtin() -> Iterator[Image.Image]:
    return (image for path in sorted(BUILTIN.glob("*.jpg")) for image in images.read(path))
