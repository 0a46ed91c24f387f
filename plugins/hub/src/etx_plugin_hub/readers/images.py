"""Images, as a viewer would show them, in RGB."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

import etx

# Some of these need a Pillow plugin. They are listed so that such a file is named as unreadable, not left out.
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
)
MAX_PIXELS = 64_000_000


def read(path: Path) -> Iterator[Image.Image]:
    too_large = etx.UsageError(
        f"{path} has more than {MAX_PIXELS:,} pixels, the limit.", "Scale it down, or remove it.", code="bad-samples"
    )
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:  # Only the header has been read.
                raise too_large
            image = _in_rgb(ImageOps.exif_transpose(file))
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is damaged, or in a format that Pillow lacks" if is_unknown else error
        raise etx.UsageError(
            f"{path} is not a readable image: {cause}.", "Remove it, or save it again.", code="bad-samples"
        ) from error
    yield image


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these to 255, which leaves them white.
        values = np.asarray(image, np.float64)
        peak = values.max()
        white = 65535 if "16" in image.mode or peak > 255 else 1 if image.mode == "F" and peak <= 1 else 255
        image = Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")
