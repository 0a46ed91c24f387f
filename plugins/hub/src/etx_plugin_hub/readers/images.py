"""Images, as a viewer would show them, in RGB."""

from __future__ import annotations

import contextlib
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
        with _without_pillows_warnings(), Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:  # Only the header has been read.
                raise too_large
            # Of 16 bits in colour, Pillow keeps the upper 8.
            is_narrowed = file.format in ("PNG", "TIFF") and any(";16" in str(tile[3]) for tile in file.tile)
            image = _in_rgb(_in_8_bits(path, ImageOps.exif_transpose(file), is_narrowed))
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is damaged, or in a format that Pillow lacks" if is_unknown else error
        raise etx.UsageError(
            f"{path} is not a readable image: {cause}.", "Remove it, or save it again.", code="bad-samples"
        ) from error
    yield image


def _in_8_bits(path: Path, image: Image.Image, is_narrowed: bool) -> Image.Image:
    """A file does not say which value is white. So its brightest must be near one of the usual ones."""
    is_wide = image.mode.startswith("I") or image.mode == "F"  # Pillow would clip these to 255.
    if not (is_wide or is_narrowed):
        return image
    values = np.asarray(image) if is_wide else np.asarray(image.convert("RGB"), np.uint16) * 257
    low, peak = float(values.min()), float(values.max())
    whites = (1, 255) if image.mode == "F" else (255, 65535)
    white = next((white for white in whites if low >= 0 and white / 4 < peak <= white), None)
    if low == peak == 0 or (is_wide and image.mode != "F" and 0 <= low <= peak <= 65535 and not (values % 257).any()):
        white = 65535  # It is black, or was made of 8 bits, however dark it is.
    if white is None:
        raise etx.UsageError(
            f"{path} has values from {low:g} to {peak:g}, so which of them is white cannot be told.",
            "Save it in 8 bits, scaled as your app will scale it, or give the model's inputs as .npy files.",
            code="bad-samples",
        )
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8)) if is_wide else image


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


@contextlib.contextmanager
def _without_pillows_warnings() -> Iterator[None]:
    """Hide Pillow's warnings and no others, since the filters apply to every thread."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield
